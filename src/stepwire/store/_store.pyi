class Store:
    failure: str | None
