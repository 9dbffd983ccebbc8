create table images (
    image_id varchar, source varchar, key varchar, shard varchar, status varchar, error varchar,
    label varchar, source_text varchar, width integer, height integer, content_hash varchar,
    metadata json, phash bigint, source_score double, skipped varchar
);

create table captions (
    image_id varchar, key varchar, captioner varchar, status varchar, caption varchar,
    error varchar, prompt varchar, finish_reason varchar, prompt_tokens integer,
    output_tokens integer, fingerprint varchar, flags varchar[], score double, seconds double,
    wait_seconds double, engine varchar, reply varchar
);

create table captioners (
    captioner varchar, rank integer, model varchar, version varchar, subset varchar
);

create table edits (image_id varchar, content_hash varchar, caption varchar, exclude boolean);
