"""The API client, and the reading of runs and logs, behind `status` and `logs`. It only reads."""
