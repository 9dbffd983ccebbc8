"""The words that a lexicon's tags do not tell enough about. None of these lists limits what is
asked about: a noun that is in none of them is a claim.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _phrases(text: str) -> frozenset[str]:
    return frozenset(" ".join(phrase.split()) for phrase in text.split(","))


FUNCTION_TAGS = _words("CC CD DT EX IN MD PDT PRP PRP$ RP TO WDT WP WP$ WRB BE")
_BY_TAG = {
    "BE": "is are was were be been being am",
    "MD": "do does did cannot",
    "DT": "a an the this these those some any each every another no several many few both all "
    "multiple various numerous either much",
    "PRP$": "his her its their my your our",
    "PRP": "it he she they we you i him them us me itself himself herself themselves something "
    "anything nothing everything someone somebody anyone everyone none others ones",
    "WDT": "which that who what whose where when while whereas because although though",
    "IN": "near next inside outside beside behind beneath underneath atop alongside along around "
    "past toward towards above below across up down off out over like such including amidst amid "
    "plus via versus",
    "CC": "and or but nor neither yet &",
    "RB": "not never also very too just only even still well here together away nearby overhead "
    "outdoors indoors overall upright upside alone apart ahead forward close first more most",
    "CD": "one two three four five six seven eight nine ten eleven twelve dozen",
    "JJ": "other same own different little overcast iconic round third fourth fifth sixth",
    "NN": "tv suv t-shirt",
    "NNS": "people cattle police tvs suvs",
}
TAGS = {word: tag for tag, words in _BY_TAG.items() for word in words.split()}
SINGULAR = _words("a an one each every another this")

# Common in other languages, and no English words
FOREIGN = _words("""
    el la los las un una unos del con en y que por para sobre le les une des du et dans sur avec
    est au aux de der das ein eine einem einer einen und mit im auf ist dem il di che della nel sul
    sulla uno um uma com em na da het een op og och ett med av yang dan ve bir je se ja
""")

# After a noun these are verbs, as in "a man rides". Other words that can be both are nouns there.
VERBS = _words("""
    stand sit look feature show display hold rest lie lay walk ride fly hang lean pose smile play
    wait run jump eat drink graze wear carry drive travel move pass cross float swim sleep stare
    gaze face use appear seem contain include depict capture showcase add create cast reflect
    surround cover fill dominate occupy stretch extend lead rise grow provide offer suggest
    indicate read say make take give get go come gather work talk watch throw catch hit cut
    prepare enjoy need highlight contrast complement frame line dot adorn shine reach pull push
    perch climb consist remain serve share perform present reveal convey evoke help keep try
    crouch kneel
""")
# These are also the last words of compounds, as in "power lines" and "tv stand".
ALSO_HEADS = _words("stand display rest line dot frame cover watch drink face ride run work show")
# Verbs that name a kind of thing, as in "dining table"
KINDS = _words("""
    dining living parking cutting chopping frying washing sewing sleeping swimming shopping baking
    cooking serving mixing measuring rolling rocking folding fishing watering vending boxing bathing
    wrapping steering dressing waiting ironing drying changing loading landing
""")
ING_NOUNS = _words("""
    building ceiling painting drawing railing clothing bedding flooring siding fencing frosting
    icing topping piercing awning carving molding netting piping plumbing shelving paneling marking
""")
# Their first word makes them another thing.
COMPOUNDS = _phrases("""
    hot dog, hot tub, remote control, french fries, high chair, high heels, polar bear, light bulb,
    light switch, light fixture, light pole, light post, orange juice, stuffed animal, stuffed toy,
    potted plant, mobile phone, sweet potato, green bean, soft drink, cotton candy, top hat,
    picture frame, photo frame, power line, rest room, air balloon, entertainment center,
    air conditioner, fire place, stove top, counter top, tank top, control panel, side table,
    ferris wheel, christmas tree, traffic light, street light
""")
# Usually adjectives, but things where nothing follows them
ADJECTIVE_NOUNS = _words(
    "orange remote light mobile adult male female chief square net plain cream"
)
COLOURS = _words("""
    red orange yellow green blue purple violet pink brown black white gray grey beige tan silver
    gold golden teal turquoise maroon navy cream
""")
COUNTS = _words("two three four five six seven eight nine ten 2 3 4 5 6 7 8 9 10")
# A quotation is text in the picture if its sentence has one of these.
WRITING = _words("""
    read reading say saying text word letter lettering writing written printed spell spelling
    labeled labelled label marked inscribed inscription sign logo banner number name display
""")
UNCOUNTED = _words("""
    water grass snow sand ice dirt mud gravel smoke steam fog rain foliage vegetation greenery hay
    food bread rice pasta meat cheese butter broccoli lettuce spinach milk wine juice sauce cream
    furniture luggage equipment clothing jewelry bedding traffic graffiti trash debris livestock
    wood metal steel plastic leather fabric concrete
""")
MATERIALS = _words("metal steel plastic wood leather fabric concrete ceramic porcelain chrome iron")

# What follows one of these is not said to be there: the next things named, or the whole clause.
DENIALS = _phrases("""
    no, without, neither, nor, lack, lacks, lacking, missing, absence of, devoid of, free of,
    empty of, clear of, instead of, than, none of, shaped like, shape of, form of, size of,
    resembling, resemble, resembles, reminiscent of, similar to, akin to, compared to, unlike,
    prohibiting, prohibits, forbidding, forbids,
    typical of, typical for, characteristic of, common in, waiting for, waits for, wait for,
    looking for, searching for, search of, ready for, used for, designed for, suitable for,
    meant for, intended for, perfect for, ideal for, space for, room for
""")
CLAUSE_DENIALS = _phrases("""
    not, never, cannot, if, as though, whether, would, used to, designed to, about to, ready to,
    meant to, intended to, found in, used in, associated with
""")
SEEN = _words("visible present seen shown pictured depicted there included discernible view sight")
UNSEEN = _words("absent missing invisible nowhere unseen")

# The word before one of these is the thing: "kitchen area".
PLACES = _words("""
    area scene setting environment space setup surface top section unit piece slice
    stock photo image picture illustration vector background
""")
# Nouns that are no thing to look for
ABSTRACT = PLACES | _words("""
    hurry reds yellows blues browns blacks whites grays greys semi-circle semicircle project
    onset scenario blend response characteristic camaraderie disrepair
    image picture photo photograph pic shot snapshot view close-up closeup frame viewer observer
    photographer vector stock clipart render screenshot portrait foreground background backdrop
    midground middle center centre left right side bottom front back rear corner edge end part half
    third rest base horizon perspective angle focus depth point spot place level layer row line
    height width length size scale shape form north south east west interior exterior surroundings
    landscape scenery outdoors range way group pair couple bunch lot number variety array set series
    kind type sort style mix bit stack pile cluster herd flock batch amount plenty handful total
    bundle patch object item thing stuff detail feature subject figure content material matter
    structure accessory supply essential individual component aspect factor attribute color colour
    hue shade tone tint palette scheme contrast texture pattern design finish theme lighting source
    shadow glow sunlight daylight highlight blur exposure silhouette atmosphere mood feel feeling
    sense vibe air aura charm appeal beauty calm peace comfort warmth character look touch effect
    impact interest aesthetic decor layout order day night time daytime nighttime morning afternoon
    evening noon midday dusk dawn hour minute second week month year season summer winter spring
    autumn fall era age period century weather climate nature life world history culture work use
    purpose role task process event display show state manner fact idea concept context story
    summary overview analysis answer example note name title term info data hint clue help need
    speed progress practice play game match sport fun leisure travel trip journey walk ride break
    pose posture gesture gaze smile stride trick flight attire outfit wear love joy hope care health
    safety energy power growth value price cost sale service brand model make category standard
    breed species mode method approach support access storage transport repair damage clutter mess
    harmony symmetry anomaly change choice cause result reason issue problem risk benefit goal plan
    effort emphasis contact control reach rhythm flow noise sound taste smell flavor meal inch mile
    degree percent thanks today yesterday tomorrow home text word letter lettering writing font
    language message print signature copy region locale site venue zone country expanse stretch
    habitat ecosystem terrain infrastructure architecture boundary confines outline contour heart
    midst core basis extent gap margin tip curve slope arc behavior behaviour demeanor attitude
    spirit soul mind thought memory dream desire delight pleasure sorrow anger fear surprise wonder
    awe pride humor mystery drama intrigue whimsy nostalgia solitude quiet bustle hustle chaos grace
    majesty grandeur splendor luxury glamour flair allure vibrancy intimacy privacy accuracy
    efficiency urgency consistency tendency strength weight volume mass bulk build physique freedom
    faith trust truth courage wealth poverty success victory luck fortune hunger thirst knowledge
    skill talent technique technology art craft artistry imagery photography geometry biology
    ecology industry economy commerce trade company society heritage origin future past present
    beginning start halt pause visit stay arrival departure exercise workout training study research
    lesson advice guide tutorial review update news report recipe lifestyle hobby habit routine
    ritual ceremony holiday weekend adventure gradient streak accent trace dash splash pop burst
    glimpse sight sheen shine gleam glare narrative symbol reminder tribute counterpoint stage phase
    turn course pace rate measure limit advantage favor behalf regard respect terms manufacturer
    user owner hygiene upkeep remodel neglect decay tear youth gender race temperature heat cold
    breeze wind dark gloom sunshine royalty praise welcome
""")
# These go without saying, and small models deny them even where they are plain to see.
IMPLIED = _words("sky sun light skin fur hair body chest neck head arm leg roof facade")
IDIOMS = _phrases(
    "the camera, on board, keep watch, keeps watch, sign of, signs of, on hand, foot of"
)
ABSTRACT_ENDINGS = ("ness", "ity", "tion", "sion", "ment", "ance", "ence", "ism", "ship", "hood")
# Things, in spite of those endings
CONCRETE = _words("""
    harness city station lotion potion decoration intersection plantation vegetation carnation
    television mansion pavement apartment monument ornament equipment instrument basement cement
    garment document compartment condiment embankment parchment advertisement appliance ambulance
    entrance lance fence prism ship spaceship battleship warship airship steamship hood workstation
""")
_IRREGULAR = _words("people men women children feet teeth geese mice oxen cattle police cacti")


def stems(word: str) -> tuple[str, ...]:
    """The word, and what it may be without the -s of a plural or a verb."""
    if word.endswith(("ches", "shes", "xes", "sses", "oes")):
        return word, word[:-1], word[:-2]
    if word.endswith("ies"):
        return word, word[:-1], f"{word[:-3]}y"
    return word, word.removesuffix("s")


def is_plural(noun: str) -> bool:
    if noun in _IRREGULAR or (noun.endswith("men") and not noun.endswith(("amen", "omen", "imen"))):
        return True
    singular = ("ss", "us", "is", "lens", "canvas", "gas", "atlas", "women")
    return noun.endswith(("women", "skis", "taxis", "kiwis", "menus")) or (
        noun.endswith("s") and not noun.endswith(singular)
    )
