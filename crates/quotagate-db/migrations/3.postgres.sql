-- Each node rewrites its row every second while it has calls running.
ALTER TABLE idempotency_nodes SET (fillfactor = 50);
