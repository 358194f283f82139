-- Writes every value, or none if a key's version is not the expected one. Version 0 means an absent key,
-- and a key with a null value is only checked. Rows are taken in key order, so writers cannot deadlock.
CREATE OR REPLACE FUNCTION tower_quota_write(
    keys text[], expected bigint[], base64_values text[], ttls_ms bigint[], new_version bigint
) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '3s' SET enable_seqscan = off AS $$
DECLARE
    change record;
BEGIN
    FOR change IN
        SELECT key, version, decode(value, 'base64') AS value,
            clock_timestamp() + ttl_ms * interval '1 millisecond' AS expires
        FROM unnest(keys, expected, base64_values, ttls_ms) AS given (key, version, value, ttl_ms)
        ORDER BY key COLLATE "C"
    LOOP
        IF change.value IS NULL THEN
            PERFORM WHERE change.version = coalesce((SELECT version FROM tower_quota WHERE key = change.key), 0);
        ELSIF change.version = 0 THEN
            INSERT INTO tower_quota AS stored VALUES (change.key, new_version, change.expires, change.value)
            ON CONFLICT (key) DO UPDATE SET version = new_version, expires = change.expires, value = change.value
            WHERE stored.version = 0;
        ELSE
            UPDATE tower_quota SET version = new_version, expires = change.expires, value = change.value
            WHERE key = change.key AND version = change.version;
        END IF;
        IF NOT FOUND THEN
            RAISE no_data_found;
        END IF;
    END LOOP;
    RETURN true;
EXCEPTION WHEN no_data_found THEN
    RETURN false;
END
$$;
