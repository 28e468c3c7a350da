-- Rows are rewritten all the time, which is cheapest when the new version fits on the same page.
ALTER TABLE durable_counts SET (fillfactor = 70);
