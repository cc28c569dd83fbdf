from tests.support.exports import stepwire  # noqa: F401
