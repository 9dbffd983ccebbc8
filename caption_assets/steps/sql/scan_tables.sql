-- What a scan compares. Only these narrow columns enter DuckDB; the rows themselves stay spooled.

-- The images that the sources hold.
create table listed (
    source integer,
    position bigint,  -- in its source's listing
    image_id uuid,    -- the 32 hex digits, in 16 bytes
    digest ubigint,
    size varchar,     -- of its file, or a word such as 'missing'
    label varchar,    -- label and lot are filled only to draw a sample
    lot ubigint
);

-- The live images that the store has of one source.
create table known (
    position bigint,
    shard varchar,
    image_id uuid,
    digest ubigint,        -- null if it must be taken again in any case
    size varchar,
    unopened_size varchar  -- its container's size today, if a sample left that unopened
);

-- The sample, if there is a limit.
create table chosen (image_id uuid);

create macro digest(locator, signature, label, source_text, metadata, error) as
    md5_number_lower(
        json_array(hex(locator), signature, label, source_text, metadata, error)::varchar
    );

create macro file_size(signature) as split_part(signature, ':', 1);
