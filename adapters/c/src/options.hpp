#pragma once

// The options of explicit calls, from JSON objects. Null gives the defaults. An unknown key or a
// value of another type throws Error{invalid_use}.

#include "stepkeep/reader.hpp"

namespace stepkeep::c {

SaveOptions save_options(const char* json);
RestoreOptions restore_options(const char* json);
LoadOptions load_options(const char* json);
ExportOptions export_options(const char* json);
ReadOptions read_options(const char* json);
FollowOptions follow_options(const char* json);

}  // namespace stepkeep::c
