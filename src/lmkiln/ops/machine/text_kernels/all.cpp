// The kernels for text: byte-level BPE, and the hashes of lines. native_text.py calls them.
// No header is included, so that it compiles in half a second.

#include "lists.h"
#include "words.h"

#include "encoding.h"
#include "lines.h"
#include "training.h"
