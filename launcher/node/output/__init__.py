"""Move what ranks print into their logs."""
