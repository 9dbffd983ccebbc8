from openers
qualify row_number() over (partition by captioner order by share desc) <= 3
order by captioner, share desc
