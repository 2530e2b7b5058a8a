"""The part of the launcher that runs in every pod and supervises its workers."""
