from openers semi join (from captioners where schema is null) using (captioner)
qualify row_number() over (partition by captioner order by share desc) <= 3
order by captioner, share desc
