"""The diagnostics archive: what is needed to study a failure away from the bench."""
