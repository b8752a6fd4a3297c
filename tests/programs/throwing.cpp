// Parses numbers, of which some throw through several frames. The argument is the seconds to work.
#include "burn.h"
#include <map>
#include <stdexcept>
#include <string>

namespace shop {
template <typename Key> class Ledger {
    std::map<Key, long> totals;

  public:
    FRAME void add(const Key &key, const std::string &amount) { totals[key] += std::stol(amount); }
};

FRAME static long serve(Ledger<std::string> &ledger, int round) {
    try {
        ledger.add("item " + std::to_string(round % 500), round % 20 == 0 ? "many" : std::to_string(round));
        return 0;
    } catch (const std::invalid_argument &) {
        return 1;
    }
}
} // namespace shop

int main(int count, char **arguments) {
    shop::Ledger<std::string> ledger;
    long failures = 0;
    say("ready");
    while (count > 1 && cpu_seconds() < atof(arguments[1])) {
        for (int round = 0; round < 2000; round++) {
            failures += shop::serve(ledger, round);
        }
    }
    return failures > 0 ? 0 : 3;
}
