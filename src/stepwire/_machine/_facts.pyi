from stepwire._machine._hardware import Port, UnusableDevice

SHM_CONNECTION_BYTES: int
RDMA_CONNECTION_BYTES: int

def why_no_rdma() -> str: ...
def survey_rdma() -> tuple[list[Port], list[UnusableDevice]]: ...
