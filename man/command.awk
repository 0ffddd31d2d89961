# Prints pinpool(1), from the texts of --help in the given sources. The first is the command's own.
# Variables: version and date.

function print_line(line,    option) {
    if (line ~ /^Usage: /) {
        split(line, words, " ")
        print (++usages == 1 ? ".SH SYNOPSIS" : ".SH PINPOOL " toupper(words[3]))
        print ".B " literal(substr(line, 8)) (usages == 1 ? "\n.SH DESCRIPTION" : "")
        wants_paragraph = usages > 1
    } else if (line == "") {
        wants_paragraph = usages > 1 || has_text
    } else if (match(line, /^  [^ ]+( [^ ]+)*  +/)) {
        option = substr(line, 3, RLENGTH - 2)
        sub(/ +$/, "", option)
        print ".TP\n.B " literal(option) "\n" literal(substr(line, RLENGTH + 1))
        wants_paragraph = 0
        has_text = 1
    } else {
        sub(/^ +/, "", line)
        print (wants_paragraph ? ".PP\n" : "") literal(line)
        wants_paragraph = 0
        has_text = 1
    }
}

BEGIN {
    print title("pinpool", 1)
    print ".SH NAME\npinpool \\- speed up a CUDA program's copies, and look at pinned memory"
}

/^static const char [a-z_]*(usage|help)\[\] =/ {
    in_usage = 1
}

in_usage && match($0, /".*"/) {
    text = text substr($0, RSTART + 1, RLENGTH - 2)
}

in_usage && /";$/ {
    gsub(/\\"/, "\"", text)
    count = split(text, lines, /\\n/)
    for (i = 1; i < count; i++)
        print_line(lines[i])
    in_usage = 0
    text = ""
}

END {
    print ".SH ENVIRONMENT\n.TP\n.B PINPOOL_CONF"
    print "Options of the default pool, such as max_pinned=4G. They win over the program's."
    print ".SH SEE ALSO\n.BR pinpool-formats (5),\n.BR pinpool_create (3),\n.BR pinpool_alloc (3),\n.BR pinpool_record (3)"
}
