import os
import shutil
import signal
import sys

import pytest

from tests.support.sites import unavailable


@pytest.fixture(scope="package")
def spark_files(tmp_path_factory):
    """Where the cluster has its logs and its event log."""
    return tmp_path_factory.mktemp("spark")


@pytest.fixture(scope="package")
def spark(spark_files):
    """A master, two workers and two executors of one core, all on loopback."""
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        unavailable("Spark needs Java 17 or later: sudo apt-get install default-jre-headless")
    import pyspark
    from pyspark.sql import SparkSession

    # Workers write their executors' logs under SPARK_HOME.
    home = spark_files / "home"
    (home / "conf").mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(os.path.join(pyspark.__path__[0], name))
    quick_start = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": quick_start,
        "spark.executor.extraJavaOptions": quick_start,
        "spark.local.dir": spark_files,
        "spark.sql.warehouse.dir": spark_files / "warehouse",
        "spark.sql.shuffle.partitions": 2,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": spark_files,
        "spark.ui.port": 0,
        "spark.ui.showConsoleProgress": "false",
        "spark.rpc.askTimeout": "10min",
        "spark.network.timeout": "700s",
    }
    on_ctrl_c = signal.getsignal(signal.SIGINT)  # Spark puts its own in place, and leaves it.
    builder = SparkSession.builder.master("local-cluster[2,1,1024]")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"):
            patch.setenv(name, "127.0.0.1")
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_SCALA_VERSION", _scala_version(home))
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = builder.config(map={k: str(v) for k, v in settings.items()}).getOrCreate()
    jvm = session.sparkContext._gateway
    yield session
    signal.signal(signal.SIGINT, on_ctrl_c)
    session.stop()
    jvm.shutdown()
    jvm.proc.stdin.close()  # Which ends it.
    jvm.proc.wait(60)


def _scala_version(home):
    (library,) = (home / "jars").glob("scala-library-*.jar")
    return ".".join(library.stem.removeprefix("scala-library-").split(".")[:2])
