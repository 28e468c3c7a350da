-- One row for each Idempotency-Key. Times are Unix milliseconds by the database's clock.
CREATE TABLE idempotency (
    id BYTEA PRIMARY KEY, -- a hash of the key and whose it is
    request BYTEA NOT NULL, -- a hash of the request
    attempt BIGINT NOT NULL, -- names the claim, so that no other can end it
    node BIGINT, -- that makes the call; null once it has ended
    expires BIGINT NOT NULL,
    status BIGINT, -- null until there is an answer
    headers BYTEA,
    body BYTEA
);
CREATE INDEX idempotency_by_expiry ON idempotency (expires);

-- A call is still running while its node renews this lease.
CREATE TABLE idempotency_nodes (id BIGINT PRIMARY KEY, lease BIGINT NOT NULL);
