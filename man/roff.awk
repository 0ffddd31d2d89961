# What the two generators share.

# Text stays text: no line becomes a request, and no backslash an escape.
function escaped(text) {
    gsub(/\\/, "\\e", text)
    return text ~ /^[.']/ ? "\\&" text : text
}

# Options and code keep their minus signs.
function literal(text) {
    text = escaped(text)
    gsub(/-/, "\\-", text)
    return text
}

function title(name, section) {
    return ".TH " toupper(name) " " section " " date " \"pinpool " version "\" \"pinpool manual\"\n.nh\n.ad l"
}

function fail(message) {
    print FILENAME ":" FNR ": " message >"/dev/stderr"
    failed = 1
    exit 1
}
