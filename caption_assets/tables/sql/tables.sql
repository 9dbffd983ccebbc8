create table images (
    image_id varchar, source varchar, key varchar, shard varchar, status varchar, error varchar,
    label varchar, source_text varchar, width integer, height integer, content_hash varchar,
    metadata json, phash bigint, source_score double, skipped varchar, sharpness double,
    brightness double, entropy double, duplicate_of varchar, source_flags varchar[],
    source_pruned_flags varchar[], source_pruned varchar
);

create table captions (
    image_id varchar, key varchar, captioner varchar, status varchar, caption varchar,
    error varchar, prompt varchar, finish_reason varchar, prompt_tokens integer,
    output_tokens integer, fingerprint varchar, flags varchar[], score double, seconds double,
    wait_seconds double, engine varchar, reply varchar, pruned_flags varchar[], pruned varchar
);

create table claims (
    image_id varchar, captioner varchar, sentence varchar, claim varchar, support double,
    claim_start integer, claim_end integer, sentence_start integer, sentence_end integer
);

create table captioners (
    captioner varchar, rank integer, model varchar, version varchar, subset varchar,
    variant varchar, schema varchar
);

create table edits (
    image_id varchar, content_hash varchar, caption varchar, exclude boolean, variant varchar
);

create table final_captions (
    image_id varchar, key varchar, caption varchar, chosen_from varchar, raw_caption varchar,
    score double, flags varchar[]
);

create table duplicates (image_id varchar, key varchar, duplicate_of varchar, kind varchar);

-- What lets the next build update a copy of this file. parts.sql adds a table for each part.
create schema bookkeeping;
create table bookkeeping.build (settings varchar, project varchar);
create table bookkeeping.shards (
    shard varchar, size integer, inputs varchar, files varchar, exclusions varchar, merged boolean
);
create table bookkeeping.similar_hashes (phash bigint, root bigint);
create table bookkeeping.repeated_texts (text ubigint);
create table bookkeeping.shard_vocabularies (captioner varchar, shard varchar, vocabulary bigint);
create table bookkeeping.label_vocabularies (captioner varchar, label varchar, vocabulary bigint);

-- `main` is stored once, in `final_captions`.
create table bookkeeping.other_variants as
select image_id, key, 'main' as variant, * exclude (image_id, key) from final_captions;

create view final_variants as
select image_id, key, 'main' as variant, caption, chosen_from, raw_caption, score, flags
from final_captions
union all from bookkeeping.other_variants;
