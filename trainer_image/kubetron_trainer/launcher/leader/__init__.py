"""The part of the launcher that runs in pod 0 and decides for the whole run."""
