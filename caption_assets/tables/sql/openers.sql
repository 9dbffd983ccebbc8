create or replace temp macro without_opener(text) as regexp_replace(text,
    '^\s*(?:(?:the|this) (?:image|picture|photo(?:graph)?) '
    || '(?:shows|depicts|features|displays|presents|captures|showcases|portrays|contains|is of)'
    || '(?: off| that)?:?|(?:this|the image|it) is an? (?:image|picture|photo(?:graph)?) of'
    || '|in (?:the|this) (?:image|picture|photo(?:graph)?)'
    || '(?:,? (?:we|i|you) can see(?: that)?|,? there (?:is|are)|,)|caption:)\s+(\S)',
    '\1', 'i');

-- A model's `text`, and the same as `short` once its opener is gone. After a prefix such as
-- "ohwx dog, ", only a word that is surely no name loses its capital.
create or replace temp macro recased(text, short) as case
    when getvariable('starts_sentence') then if(short = text, text, upper(short[1]) || short[2:])
    when regexp_matches(short,
        '^(An?|The|This|These|There|It|In|On|At|Some|Several|Many|One|Two|Three|Four|Five) '
    ) then lower(short[1]) || short[2:]
    else short end;

-- A variant's rules strip the opener themselves. An edit and a source's text keep theirs.
create or replace temp macro final_text(caption, chosen_from) as
if(getvariable('rewrites') or not getvariable('strip_openers')
    or chosen_from in ('edit', 'source_text'), caption, without_opener(caption));
