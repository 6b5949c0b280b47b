"""The machinery behind `take-turns`, `tickets` and `hold`."""
