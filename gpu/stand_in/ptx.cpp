// Runs the PTX that NVRTC gives, one thread after another.
//
// That suits mpicoll's kernels and CuPy's elementwise ones. A kernel with shared memory, barriers,
// atomics, calls or an instruction that is missing here is refused at its launch.

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "device.h"

using std::string, std::vector;
typedef uint64_t Word;

#define OPCODES(X) X(mov) X(cvta) X(ld) X(st) X(cvt) X(add) X(sub) X(mul) X(mad) X(fma) X(div) X(rem) \
    X(min) X(max) X(neg) X(abs) X(and) X(or) X(xor) X(not) X(shl) X(shr) X(bfi) X(bfe) X(prmt) \
    X(shf) X(popc) X(clz) X(brev) X(setp) X(selp) X(bra) X(ret)
#define AS_CONSTANT(name) name##_,
#define AS_TEXT(name) #name,
enum Opcode { OPCODES(AS_CONSTANT) };
static const vector<string> OPCODE_NAMES = {OPCODES(AS_TEXT)};
// The float comparisons that hold for NaN come 6 after their plain forms.
static const vector<string> COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu",
                                           "leu", "gtu", "geu", "num", "nan"};
static const vector<string> WITHOUT_EFFECT = {"global", "param", "local", "to", "nc", "uni", "rn", "lo",
                                              "v2", "v4", "volatile", "wrap", "r"};

struct Type { char kind = 'b'; int bits = 64; };

struct Instruction {
    Opcode opcode;
    Type type, source;  // the latter for cvt
    int guard = -1, comparison = 0, elements = 1;
    bool is_negated = false, is_wide = false, is_high = false, flushes = false, rounds = false,
         truncates = false;
    Word offset = 0;
    vector<int> operands;  // slots, with those of a vector listed one by one
    string label;
};

struct Kernel {
    int gpu = current;
    string refusal;
    vector<Instruction> code;
    vector<Word> slots;  // the special registers, then constants and registers as they appear
    std::map<string, int> slot_by_name;
    vector<std::pair<size_t, size_t>> parameters;  // offset and size in `memory`
    alignas(64) char memory[1 << 15];              // the parameters and local arrays
    size_t used = 0;

    int slot(const string& name);
    size_t declare(const vector<string>& words);
    void add(vector<string> words);
    void run_thread();
};

// Reading

static int index_in(const vector<string>& names, const string& name) {
    auto found = std::find(names.begin(), names.end(), name);
    return found == names.end() ? -1 : found - names.begin();
}

static vector<string> split(const string& text, const char* separators) {
    vector<string> words;
    for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != string::npos;) {
        size_t end = std::min(text.find_first_of(separators, at), text.size());
        words.push_back(text.substr(at, end - at));
        at = end;
    }
    return words;
}

int Kernel::slot(const string& name) {
    auto [entry, is_new] = slot_by_name.emplace(name, slots.size());
    if (!is_new) return entry->second;
    bool is_float = name[0] == '0' && name.size() > 2 && strchr("fFdD", name[1]);
    if (is_float) slots.push_back(strtoull(name.c_str() + 2, nullptr, 16));
    else slots.push_back(strtoull(name.c_str(), nullptr, 0));  // 0 for a register
    return entry->second;
}

// Such as `.param .align 8 .b8 name[16]`. The name becomes a constant that holds its address.
size_t Kernel::declare(const vector<string>& words) {
    size_t size = 0;
    for (auto& word : words)
        if (word[0] == '.' && isdigit(word[2])) size = atoi(word.c_str() + 2) / 8;
    auto name = split(words.back(), "[]");
    size *= name.size() > 1 ? stoi(name[1]) : 1;
    used = (used + 15) / 16 * 16;
    if (used + size > sizeof memory) fault("a kernel has too many parameters");
    int place = slot(name[0]);
    slots[place] = (Word)(memory + used);
    return used += size, size;
}

void Kernel::add(vector<string> words) {
    Instruction next;
    if (words[0][0] == '@') {
        next.is_negated = words[0][1] == '!';
        next.guard = slot(words[0].substr(1 + next.is_negated));
        words.erase(words.begin());
    }
    auto parts = split(words[0], ".");
    int opcode = index_in(OPCODE_NAMES, parts[0]), types = 0;
    if (opcode < 0) refusal = words[0];
    next.opcode = (Opcode)opcode;
    for (auto& part : vector<string>(parts.begin() + 1, parts.end())) {
        bool is_type = strchr("busf", part[0]) && part.find_first_not_of("0123456789", 1) == string::npos;
        if (is_type || part == "pred") {
            next.source = is_type ? Type{part[0], atoi(part.c_str() + 1)} : Type{'b', 1};
            if (!types++) next.type = next.source;
        } else if (opcode == setp_ && index_in(COMPARISONS, part) >= 0) {
            next.comparison = index_in(COMPARISONS, part);
        } else if (part == "wide") next.is_wide = true;
        else if ((part == "hi" && opcode != setp_) || part == "l") next.is_high = true;
        else if (part == "ftz") next.flushes = true;
        else if (part == "rni") next.rounds = true;
        else if (part == "rzi") next.truncates = true;
        else if (opcode == setp_ || index_in(WITHOUT_EFFECT, part) < 0) refusal = words[0];
    }
    for (size_t at = 1; at < words.size(); at++) {
        auto sum = split(words[at], "[+]");
        next.operands.push_back(slot(sum[0]));
        if (sum.size() > 1) next.offset = strtoull(sum[1].c_str(), nullptr, 0);
    }
    if (opcode == bra_) next.label = words[1];
    if (opcode == ld_ || opcode == st_ || opcode == mov_) next.elements = next.operands.size() - 1;
    next.operands.resize(std::max<size_t>(next.operands.size(), 5));
    code.push_back(next);
}

int find_kernel(Kernel** found, const string& ptx, const char* name) {
    size_t head = ptx.find(".entry " + string(name) + "(");
    if (head == string::npos) return NOT_FOUND;
    Kernel& kernel = *(*found = new Kernel);
    for (string special : {"%tid", "%ntid", "%ctaid", "%nctaid"})
        for (auto axis : {".x", ".y", ".z"}) kernel.slot(special + axis);
    size_t open = ptx.find('(', head), close = ptx.find(')', head), body = ptx.find('{', close);
    for (auto& parameter : split(ptx.substr(open + 1, close - open - 1), ",")) {
        auto words = split(parameter, " \t\n");
        if (words.empty()) continue;
        size_t size = kernel.declare(words);
        kernel.parameters.push_back({kernel.used - size, size});
    }
    string text;
    for (size_t at = body + 1, depth = 1; depth; at++) {
        if (ptx.compare(at, 2, "//") == 0) at = ptx.find('\n', at);
        depth += (ptx[at] == '{') - (ptx[at] == '}');
        text += ptx[at];
    }
    std::map<string, size_t> labels;
    for (auto& statement : split(text, ";")) {
        auto words = split(statement, " \t\n,{}");
        for (; !words.empty() && words[0].back() == ':'; words.erase(words.begin()))
            labels[words[0].substr(0, words[0].size() - 1)] = kernel.code.size();
        if (words.empty() || words[0] == ".reg" || words[0] == ".pragma") continue;
        if (words[0] == ".local") kernel.declare(words);
        else kernel.add(words);
        // `mov {a, b}, c` takes a register apart, and `mov c, {a, b}` joins two.
        if (words[0].rfind("mov", 0) == 0 && words.size() > 3)
            kernel.code.back().is_high = statement.rfind('}') < statement.rfind(',');
    }
    for (auto& instruction : kernel.code)
        if (instruction.opcode == bra_) instruction.offset = labels.at(instruction.label);
    return OK;
}

// Running

static Word mask(int bits) { return bits >= 64 ? ~Word{0} : (Word{1} << bits) - 1; }

static __int128 integer(Word word, Type type) {
    if (type.kind != 's') return word & mask(type.bits);
    return (int64_t)(word << (64 - type.bits)) >> (64 - type.bits);
}

template <class To, class From> static To bits_as(From value) {
    To result{};
    memcpy(&result, &value, std::min(sizeof(To), sizeof(From)));
    return result;
}

static float flushed(float value, bool flushes) {
    return flushes && std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value;
}

static double real(Word word, Type type, bool flushes) {
    if (type.bits == 16) return bits_as<_Float16>(word);
    return type.bits == 32 ? flushed(bits_as<float>(word), flushes) : bits_as<double>(word);
}

// A double rounds the sum, product or quotient of two floats as if it were exact.
static Word word_of(double value, Type type, bool flushes) {
    if (type.bits == 16) return bits_as<Word>((_Float16)value);
    if (type.bits == 64) return bits_as<Word>(value);
    return value != value ? 0x7FFFFFFF : bits_as<Word>(flushed(value, flushes));
}

template <class Number> static bool compare(int comparison, Number a, Number b) {
    if (a != a || b != b) return comparison >= 6 && comparison != 12;
    bool outcomes[] = {a == b, a != b, a < b, a <= b, a > b, a >= b};
    return comparison >= 12 ? comparison == 12 : outcomes[comparison % 6];
}

static Word convert(const Instruction& now, Word word) {
    Type to = now.type, from = now.source;
    if (from.kind != 'f') {
        __int128 value = integer(word, from);
        if (to.kind != 'f') return integer(value, to);
        return word_of(to.bits == 32 ? (double)(float)value : (double)value, to, now.flushes);
    }
    double value = real(word, from, now.flushes);
    value = now.rounds ? std::nearbyint(value) : now.truncates ? std::trunc(value) : value;
    if (to.kind == 'f') return word_of(value, to, now.flushes);
    __int128 highest = mask(to.bits - (to.kind == 's')), lowest = to.kind == 's' ? -highest - 1 : 0;
    return value != value ? 0 : value >= highest ? highest : value <= lowest ? lowest : (__int128)value;
}

static Word on_floats(const Instruction& now, Word x, Word y, Word z) {
    auto read = [&](Word word) { return real(word, now.type, now.flushes); };
    double a = read(x), b = read(y), c = read(z), result;
    switch (now.opcode) {
        case setp_: return compare(now.comparison, a, b);
        case add_: result = a + b; break;
        case sub_: result = a - b; break;
        case mul_: result = a * b; break;
        case div_: result = a / b; break;
        case fma_: result = now.type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c); break;
        case min_: result = std::fmin(a, b); break;
        case max_: result = std::fmax(a, b); break;
        case neg_: result = -a; break;
        case abs_: result = std::fabs(a); break;
        default: fault("no float form of " + OPCODE_NAMES[now.opcode]);
    }
    return word_of(result, now.type, now.flushes);
}

static Word on_integers(const Instruction& now, Word x, Word y, Word z, Word w) {
    __int128 a = integer(x, now.type), b = integer(y, now.type);
    int bits = now.type.bits;
    Word shift = std::min<Word>(y & mask(32), 64), picked = 0;
    switch (now.opcode) {
        case setp_: return compare(now.comparison, a, b);
        case add_: return x + y;
        case sub_: return x - y;
        case mul_: case mad_:
            return ((unsigned __int128)a * b >> now.is_high * bits) + (now.opcode == mad_ ? z : 0);
        case div_: return b ? a / b : -1;
        case rem_: return b ? a % b : a;
        case min_: return std::min(a, b);
        case max_: return std::max(a, b);
        case neg_: return -a;
        case abs_: return a < 0 ? -a : a;
        case and_: return x & y;
        case or_: return x | y;
        case xor_: return x ^ y;
        case not_: return ~x;
        case popc_: return __builtin_popcountll(x & mask(bits));
        case clz_: return a ? __builtin_clzll(x << (64 - bits)) : bits;
        case brev_:
            for (int bit = 0; bit < bits; bit++) picked = picked << 1 | (x >> bit & 1);
            return picked;
        case shl_: return (unsigned __int128)a << shift;
        case shr_: return a >> shift;
        case shf_: return now.is_high ? (a | b << 32) << (z & 31) >> 32 : (a | b << 32) >> (z & 31);
        case bfe_: return integer(a >> shift, {now.type.kind, (int)(z & 255)});
        case bfi_: return picked = mask(w & 255) << (z & 63), (y & ~picked) | (x << (z & 63) & picked);
        case prmt_:
            for (int byte = 0; byte < 4; byte++) {
                Word choice = z >> 4 * byte, value = (Word)(a | b << 32) >> 8 * (choice & 7) & 255;
                picked |= (choice & 8 ? (value >> 7) * 255 : value) << 8 * byte;
            }
            return picked;
        default: fault("no integer form of " + OPCODE_NAMES[now.opcode]);
    }
}

void Kernel::run_thread() {
    Word* r = slots.data();
    for (size_t at = 0; at < code.size();) {
        const Instruction& now = code[at++];
        if (now.guard >= 0 && (bool)(r[now.guard] & 1) == now.is_negated) continue;
        const int *o = now.operands.data(), count = now.elements, size = now.type.bits / 8;
        switch (now.opcode) {
            case ret_: return;
            case bra_: at = now.offset; break;
            case cvta_: r[o[0]] = r[o[1]]; break;
            case selp_: r[o[0]] = r[o[r[o[3]] & 1 ? 1 : 2]]; break;
            case cvt_: r[o[0]] = convert(now, r[o[1]]); break;
            case mov_: {
                int bits = now.type.bits / count;
                Word whole = now.is_high ? r[o[count]] : 0;
                for (int k = 0; k < count; k++)
                    if (now.is_high) r[o[k]] = whole >> k * bits;
                    else whole |= (r[o[k + 1]] & mask(bits)) << k * bits;
                if (!now.is_high) r[o[0]] = whole;
                break;
            }
            case ld_: case st_: {
                bool stores = now.opcode == st_;
                Word address = r[o[stores ? 0 : count]] + now.offset;
                bool is_own = address - (Word)memory < used;
                char* bytes = is_own ? (char*)address : reach(address, count * size, gpu, stores);
                for (int k = 0; k < count; k++, bytes += size) {
                    Word word = 0;
                    if (stores) memcpy(bytes, r + o[k + 1], size);
                    else memcpy(&word, bytes, size), r[o[k]] = integer(word, now.type);
                }
                break;
            }
            default:
                r[o[0]] = now.type.kind == 'f' ? on_floats(now, r[o[1]], r[o[2]], r[o[3]])
                                               : on_integers(now, r[o[1]], r[o[2]], r[o[3]], r[o[4]]);
        }
    }
}

int launch(Kernel* kernel, const unsigned* grid, const unsigned* block, void** arguments, void* on) {
    if (!kernel->refusal.empty()) {
        fprintf(stderr, "stand-in GPU: it cannot run a kernel with %s\n", kernel->refusal.c_str());
        return NOT_SUPPORTED;
    }
    if (kernel->gpu != current || stream_of(on)->gpu != current) return INVALID_HANDLE;
    vector<Word> threads(block, block + 3), blocks(grid, grid + 3);
    Word size = threads[0] * threads[1] * threads[2], count = blocks[0] * blocks[1] * blocks[2];
    if (!size || size > 1024 || !count || std::max(blocks[1], blocks[2]) > 65535) return INVALID_VALUE;
    string values(kernel->used, 0);
    for (auto [offset, nbytes] : kernel->parameters) memcpy(&values[offset], *arguments++, nbytes);
    counters.launches++;
    enqueue(on, [=] {
        memcpy(kernel->memory, values.data(), values.size());
        // Backwards, so that a kernel that counts on the order of its threads goes wrong.
        for (Word index = size * count; index--;) {
            Word *r = kernel->slots.data(), thread = index % size, number = index / size;
            for (int axis = 0; axis < 3; axis++) {
                r[axis] = thread % threads[axis], thread /= r[3 + axis] = threads[axis];
                r[6 + axis] = number % blocks[axis], number /= r[9 + axis] = blocks[axis];
            }
            kernel->run_thread();
        }
    });
    return OK;
}
