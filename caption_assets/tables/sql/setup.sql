create temp macro words(text) as string_split(lower(replace(text, e'\n', ' ')), ' ');

create temp macro word_count(text) as len(list_filter(words(text), lambda word: word != ''));

-- Equal for the captions that the flag `duplicate` counts together.
create temp macro text_hash(captioner, caption) as hash(captioner, lower(caption));

-- Equal for copies of a picture. A flat one has no perceptual hash.
create temp macro picture_hash(phash, content_hash) as
coalesce(phash, (hash(content_hash) >> 1)::bigint);

-- The images whose final caption may differ, each with the table in which its rows have changed.
create temp table changed_ids (image_id varchar, changed_in varchar);

-- For each captioner, the flags that `flagged_rate` counts, and whether it has `verify` on.
create temp table counted_flags (captioner varchar, counted varchar[], verifies boolean);
