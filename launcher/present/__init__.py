"""Turn data into what people read: the console, tables and pages."""
