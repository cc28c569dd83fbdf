class Store:
    failure: str | None
    first_clock: int
    def close(self) -> None: ...
