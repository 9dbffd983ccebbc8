"""The DuckDB tables: building, updating and querying them."""
