"""The same text as shells, launchers and editors leave it."""


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines()).encode()


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "colours": each_line("\x1b[1;32m{}\x1b[0m"),
    "rank prefixes": each_line("[rank0]:{}"),
    "timestamps": each_line("2026-03-01T10:00:00.1234567Z [default3]: {}"),
    "no last newline": lambda text: text.rstrip().encode(),
    "stray bytes": lambda text: text.encode().replace(b"\n", b"\xff\x00\n"),
    "header": lambda text: f"Results of run 7\n\n{text}".encode(),
    "stray bytes in a header": lambda text: b"R\xe9sultats of run 7\x00\n" + text.encode(),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
}
# An invalid byte, a cut character, control bytes, a colour code and a byte-order mark.
STRAYS = [b"\xff", b"\xe2\x82", b"\x00", b"\x08", b"\x0c", b"\x1f", b"\x7f", b"\x1b[0m", b"\xef\xbb\xbf"]
