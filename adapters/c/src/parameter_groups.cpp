#include "stepkeep/parameter_groups.hpp"

#include <boost/json/value_to.hpp>

#include "boundary.hpp"

using namespace stepkeep;
using namespace stepkeep::c;

namespace {

static_assert(STEPKEEP_GROUPS_SAME_ORDER == static_cast<int>(GroupRule::same_order) &&
              STEPKEEP_GROUPS_MOST_IN_COMMON == static_cast<int>(GroupRule::most_in_common));

ParameterGroups groups_argument(const char* json, std::string_view argument) {
  auto groups = boost::json::try_value_to<ParameterGroups>(json_argument(json, argument));
  if (!groups) refuse(argument, "expected an array of arrays of names");
  return std::move(*groups);
}

}  // namespace

stepkeep_error* stepkeep_match_groups(const char* saved, const char* live, int32_t rule,
                                      const char** matches) {
  return guarded([&] {
    if (rule < 0 || rule > STEPKEEP_GROUPS_MOST_IN_COMMON) refuse("rule", "it is unknown");
    boost::json::array indices;
    for (const auto index :
         match_groups(groups_argument(saved, "saved groups"), groups_argument(live, "live groups"),
                      static_cast<GroupRule>(rule))) {
      indices.push_back(index ? Json(*index) : Json());
    }
    thread_local std::string text;
    text = dump_json(std::move(indices));
    if (matches != nullptr) *matches = text.c_str();
  });
}
