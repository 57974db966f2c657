"""Read from the running code what it will do later. docs/method.md describes how."""
