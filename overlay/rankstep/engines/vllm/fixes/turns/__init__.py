"""The machinery behind `take-turns`, `tickets`, `hold` and `fast-pause`."""
