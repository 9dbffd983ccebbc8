-- Adds `flags` to the rows of `unflagged`. A flag is an entry of the list at the end, and its
-- name in FLAGS.
-- `duplicate` needs all shards, so it is in quality.sql.
with texts as (
    select *,
        lower(trim(replace(replace(coalesce(caption, ''), e'\n', ' '), '’', ''''))) as _text,
        lower(trim(replace(replace(coalesce(prompt, ''), e'\n', ' '), '’', ''''))) as _asked
    from unflagged
), split as (
    select *,
        not regexp_matches(_text, '[^\s\p{Z}]') as _empty,
        -- Text that has no spaces repeats by the character.
        if(length(_text) > 30 and not regexp_matches(_text, '[ ,]'), string_split(_text, ''),
            list_filter(string_split(replace(_text, ',', ' '), ' '), lambda word: word != '')
        ) as _words,
        replace(replace(_asked, lower(coalesce(source_text, '')), ''), lower(coalesce(label, '')), '')
            as _instruction,
        replace(replace(_text, lower(coalesce(source_text, '')), ''), lower(coalesce(label, '')), '')
            as _own
    from texts
), counted as (
    select *,
        -- How many runs of four words have been said before. Most captions need no count.
        -- A lambda must not name `_words`: DuckDB would copy the list for each of its elements.
        case when len(_words) >= 6 and list_unique(_words) < 0.8 * len(_words) then
            len(_words) - 3 - list_unique(list_transform(
                list_zip(_words, _words[2:], _words[3:], _words[4:], true), lambda run: hash(run)
            ))
        else 0 end as _again
    from split
)
select * exclude (_text, _asked, _empty, _words, _again, _instruction, _own),
if(status != 'ok' or list_contains($answering::varchar[], captioner), [], list_filter([
    if(_empty, 'empty', null),
    if(finish_reason = 'length', 'truncated', null),
    if(_again >= 16 or _again >= greatest(2, 0.35 * (len(_words) - 3)), 'repetition', null),
    -- Only as the reply's own first words, so that a quoted sign is none.
    if(regexp_matches(_text,
        '^((i''m|i am) (so |very |really )?(sorry|afraid)(,|\.|!|$| but| i | that)'
        || '|(sorry|unfortunately|apologies),? (but )?(i\b|as an|there is no image)'
        || '|i apologi[sz]e(,|\.| but| for)|as an? (ai\b|(large )?language model|text-based)'
        || '|i (can ?not|can''t|won''t|will not|don''t|do not) (help|assist|see|view|describe'
        || '|provide|identify|caption|generate|create|process|analy[sz]e|fulfil|comply|have)'
        || '|(i''m|i am) (unable|not able) to|(there is )?no (image|picture) (is |was )?(provided|attached))'
    ), 'refusal', null),
    if(not _empty and (
        not regexp_matches(_text, '[\p{L}\p{N}]')
        or regexp_matches(_text,
            '\x{fffd}.*\x{fffd}|[\x00-\x08\x0e-\x1f]|<\|[a-z_]+\|>|<(unk|pad|image|fake_token[a-z_]*)>'
            || '|[!-/:-@\[-`{-~]{10}|[a-z]{40}')
        or (length(_text) >= 20 and not regexp_matches(_text, '\p{L}\p{M}*\p{L}'))
    ), 'garbage', null),
    if(score < $mismatch_below, 'mismatch', null),
    -- What was filled into the prompt, or a word or two from it, may be its answer.
    if(not _empty and (
        (contains(_asked, rtrim(_text, '.!')) and length(_own) >= 15)
        or (length(_instruction) >= 20 and contains(_text, right(rtrim(_instruction, '.!?'), 50)))
    ), 'prompt_echo', null),
    -- The captioner's own count stands in for the trainer's tokenizer, which adds a start token.
    -- It counts reasoning too, so a cleaned reply goes by its words, and a server's by its length.
    if($token_window > 0 and $token_window < 1 + least(
        output_tokens,
        if(output_tokens is null or reply is not null, ceil(1.3 * len(_words)) + 1, null),
        strlen(_text) // 2 + 1
    ), 'too_long', null),
    if(least_support < $invented_below, 'invented', null),
    if(unverified and not _empty, 'unverified', null)
], lambda flag: flag is not null)) as flags
from counted
