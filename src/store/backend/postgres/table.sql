CREATE TABLE tower_quota (
    key text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL,
    expires timestamptz NOT NULL,
    value bytea NOT NULL
) WITH (fillfactor = 70);

COMMENT ON TABLE tower_quota IS 'tower-quota format 1';
