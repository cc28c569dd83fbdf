"""The test suite that every transport passes: `pytest --pyargs stepwire.testing`.

`STEPWIRE_TEST_URLS` names the transports to run it on. See docs/reference/transports.md.
"""
