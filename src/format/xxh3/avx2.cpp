#include "format/xxh3/compiled.hpp"

const stepkeep::xxh3::Functions stepkeep::xxh3::with_avx2 = compiled;
