/* See attention.h for the notation of these cases. */
#include "attention.h"
#include "support/family.h"

#define TINY " B=2 H=2 M=19 N=35"
#define SMALL " H=2 M=70 N=135 D=16" /* more than one tile each way */
#define CAUSAL " {causal_offset=0,}"
#define LAYOUT "{:tokens,:outer,:pad,:gap,:tokens:pad,:t,:odd,:step,:shift,:flip,:mirror,:reverse}"
#define SCORE_AXES "{[BHMN],[HMN],[MN],[B11N],[B1MN],[H11],[M1],[],[bhMN],[BHmN],[BHMn],[BHMN]:t}"

/* Each runs forward and backward. Without a dtype, it has the one that suits the target. */
static const char *const cases[] = {
    EVERY TINY " D={64,19}" CAUSAL,
    " M=130 N=200 D={128,64,256}" CAUSAL,
    " M={129,1,2,63,64,65,128} N={65,1,127,193} D=8 {,bottom_right}",
    TINY " {D=64 value_size=128,D=192 value_size=128,D=128 value_size=32,D=32 "
         "value_size=264,D=7 value_size=1,D=1 value_size=40}",
    " B=2 {H=4 G=2,H=3 G=3,H=6 G=3} M={37,1} N=70 D=32" CAUSAL,
    " B=2 H=4 G=2 M={1,3,16} N=1100 D=16 {bottom_right key_lengths,}",
    " H=300 M=5 N=9 D=8",
    " bf16 {B=65536,H=65536} M=1 N=2 D=8 chained sample=20",
    SMALL " scale={0.4,-0.25,0}" CAUSAL,

    /* Layouts */
    BOTH TINY " D=16 {q,k,v,y}" LAYOUT,
    BOTH TINY " D=64 q:tokens k:tokens v:tokens y:tokens dy:tokens dq:tokens dk:tokens dv:tokens",
    TINY " D=16 {k[BkND] v[BkNE],k[bKND] v[bKNE],q[bHMD],q[BHmD],k[BKnD],v[BKNe]}",
    " {M=1 N=35,M=35 N=1} D=16 q:junk k:junk v:junk y:junk dy:junk dq:junk dk:junk lse:junk",
    " bf16 B=3 H=2 M=19 N=35 D=16 q:far v:far y:far dk:far",
    TINY " D=16 lse{:step,:t,:mirror} lse_remainder:pad",
    " bf16" TINY " D=32 {y:f32,dy:f32,dq:f32 dk:f32 dv:f32,q:f32,v:f16,k:f32 v:f32}",

    /* What hides keys */
    SMALL " causal_offset={1,-1,65,-40,-70,500,9e18,-9e18}",
    " M={135,70} N={70,135} D=16 bottom_right {,causal_offset=-3,window=20}",
    " M=200 N=200 D=8 causal_offset={0,30} window={64,1,2,129,9e18}",
    TINY " D=16 mask" SCORE_AXES,
    SMALL " mask{,:odd,:shift,:step}" CAUSAL,
    " H=2 M=40 N=2 D=16 {mask,bias:mask dbias} {,sinks dsinks}",
    EVERY " B=5 H=2 M=19 N=135 D=16 key_lengths{,:i64:step} {,bottom_right window=40}",
    EVERY " S=6 H=2 M=150 N={150,210} D=16" PACKED " {causal_offset=0,,bottom_right}",
    " S=6 H=4 G=2 M=90 N=210 D=16" PACKED " {key_lengths bottom_right,promise,bias dbias mask,"
    "causal_offset=2 window=9,query_starts:i64:mirror key_starts:step,q:tokens k:tokens}",
    " S=70 M=100 N=100 D=16" PACKED " {promise,}",

    /* What changes scores and probabilities */
    TINY " D=16 bias" SCORE_AXES " dbias",
    BOTH SMALL " bias{,:f32,:f16,:pad,:odd,:shift,:mirror,:mask,:*30} {dbias,causal_offset=0}",
    BOTH SMALL " softcap={2,50} {,bias dbias causal_offset=0}",
    BOTH SMALL " sinks{,:f32:step,:+40,:mask} dsinks",
    EVERY TINY " D=16 dropout={0.3,1,0.00001} dropout_state{,:step}",
    " B=2 H=4 G=2 M=70 N=135 D=8 dropout=0.5" CAUSAL,
    " S=5 H=2 M=150 N=150 D=16 dropout=0.25 {,mask[N]}" PACKED,
    " B=2 H=2 M=70 N=135 D=16 dropout=0.3 mask{[B11N],[N]:step,[B111],[H1N]} {,key_lengths}",
    SMALL " {q:*60,q:+5 k:+5,q:+5 k:-5}" CAUSAL,

    /* Everything at once */
    EVERY " H=4 G=2 M=70 N=150 D=24 value_size=40 {B=2,S=4" PACKED
          "} key_lengths bottom_right window=50"
          " softcap=3 bias[HMN] dbias mask sinks dsinks dropout=0.2 dlse",
    SMALL " {shrink,own_workspace} {,bias[MN] dbias causal_offset=0,G=2 dropout=0.1}",
    TINY " D=8 {B=0,M=0,N=0,D=0 value_size=8 scale=1,value_size=0,S=1 B=1" PACKED
         "} bias dbias sinks dsinks dlse",
};

static const char *const table[] = {
    "attention" BOTH " H=2 M={70,1} N={135,1100} D=16 {,lse}",
    "attention_backward" BOTH SMALL " G=2 bias sinks {dq,dk,dv,dbias,dsinks,dq dk,dk dv,dq dv}",
    "attention_backward bf16 H=2 M=70 N=135 D=256 {dq,dk,dv}",
    "attention_backward" EVERY SMALL " dq dk dv dbias dsinks {dlse,dlse:step dy:omit}" CAUSAL,
    "attention_backward" BOTH " H=2 M=70 N=135 D=16 {,G=2,S=4" PACKED " key_lengths}"
    " dq:add{,:f32} dk:add dv:add bias[MN] dbias:add dsinks:add",
    "attention_backward" BOTH TINY " D=16 dq dk dv {dy,dq,dk,dv}" LAYOUT,
    "attention_backward" BOTH TINY " D=16 dq dk dv {dy[bhme],dy[BHMe],dlse[bhm],dbias:t,dbias:f32}",
    "attention_backward" EVERY SMALL " dq dk dv chained {causal_offset=-9,bias:+1000,sinks dsinks}",
    NULL,
};

/* Sized for a GPU of 132 multiprocessors and tiles of up to 192 by 192: each edge of a tile at
 * each tuned head size, more tiles than a pipeline has stages, several tiles for each block, and
 * caches long enough to be split. */
static const char *const large_cases[] = {
    HALVES " H=2 M=400 N=720 D={128,64,256,96,192} sample=3" CAUSAL,
    " bf16 M={127,192,193,257} N={64,128,129,192,385} D={128,64,256} sample=3 bottom_right",
    " bf16 B=3 H=50 M=300 N=300 sample=29 chained {D=64,D=128,D=256 H=30}" CAUSAL,
    " f16 B=5 H=24 G=4 M=520 N=390 D=128 q:tokens k:tokens v:tokens y:tokens sample=29 chained",
    " bf16 M=2100 N=2100 D={128,64} sample=11 chained {causal_offset=0,,causal_offset=0 "
    "window=300}",
    " bf16 B=3 H=2 M=330 N={400,403} D={64,128,256} bias[HMN] dbias" CAUSAL,
    " bf16 B=2 H=2 M=330 N=400 D={128,64,256} sample=3"
    " {mask[B1MN],softcap=3,dropout=0.3,sinks dsinks dlse,key_lengths bottom_right window=150}",
    " f16 B=2 H=2 M=330 N=400 D={128,256} sample=3 {softcap=3,mask[B1MN] dropout=0.3}",
    /* Dropout alone, at both widths, and with several work tiles for each block */
    HALVES " B=2 H=2 M=140 N=270 D={64,128} dropout=0.1 sample=7 chained mask[B11N]",
    " bf16 B=17 H=8 G=2 M=130 N=260 D={8,72} value_size=8 dropout=0.1 sample=61 chained"
    " {,key_lengths bottom_right deterministic}",
    " bf16 S={9,150} H=8 G=2 M=3000 N=3000 D={128,64} sample=11 chained promise" PACKED CAUSAL,
    " bf16 B=2 H=4 G={4,1} M={1,4} N=9000 sample=7 {D=128 key_lengths bottom_right,D=64 f16}",
    " bf16 H=4 G=4 N=33000 {M=1 D=128,M=1 D=256,M=40 D=64} sample=7",
    " bf16 B=2 H=4 G=2 M=2 N=9000 D=64 sample=7 {bottom_right window=3000,bias[H1N] dbias,mask,"
    "sinks dsinks,softcap=3,dropout=0.3,B=1 S=4 M=9 key_lengths bottom_right" PACKED "}",
    /* Slim blocks with several jobs each, and the other kernel at their width */
    HALVES " B=67 H=16 G=2 M=9 N=170 D={64,96} sample=29 chained {,key_lengths bottom_right}",
    " bf16 B=2 H=75 M=17 N=3000 D=64 sample=29 chained",
    " bf16 M={127,192,193,257} N=2100 D=64 sample=7 bottom_right",
    /* Waves that are fullest with one, two and three warpgroups */
    " bf16 H=16 {B=5 M=512,B=4 M=512,B=8 M=384} N=384 D=40 sample=61 chained",
    " bf16 B=5 H=16 M=512 N=1200 D=40 sample=61 chained bottom_right {,window=300}",
    /* Two warpgroups that take turns through many jobs of one or two steps */
    HALVES " B=34 H=16 {M=128 N=128,M=250 N=256} D=40 sample=61 chained",
    /* Sections of heads, of which the last is the largest */
    " bf16 {B=3 H=100 M=300 N=700,B=4 H=75 M=600 N=200 deterministic} D=128 causal_offset=0"
    " sample=61 chained",
    /* Tiles of dq with no work tile, with one, and with a first, a last and some in between */
    " bf16 H=4 G=2 M=600 N=530 D={56,128} sample=7 chained causal_offset=-140"
    " {,window=270,dq:add deterministic}",
    /* So few tiles of keys that each one's queries are shared out */
    " bf16 {H=9 G=3 M=933 N=933,H=2 M=1500 N=200} D={64,128} sample=7 chained"
    " {,causal_offset=0,deterministic window=300 causal_offset=0}",
    /* Maxima that keep rising, by about as much as a stale one may lag, and by far more */
    HALVES " M=140 N=900 D={64,128,256} q:*{12,30} sample=3 chained {,bottom_right window=500}",
    /* Both kinds of job at width 256, in order too, and sums of dq that end inside a block */
    " bf16 B=2 H=4 G=2 M={17,330} N=400 D={136,200} value_size=256 sample=3 chained"
    " {bottom_right,deterministic causal_offset=0}",
    /* Several such jobs for each block, some with no steps */
    " bf16 B=3 H=30 M=300 N=300 D=256 sample=29 chained"
    " {softcap=3,mask[B1MN],dropout=0.3,key_lengths bottom_right}",
    " bf16 S=9 H=8 G=2 M=1500 N=1500 D=256 sample=11 chained promise causal_offset=0" PACKED,
    /* Groups of heads that the backward keeps whole, splits in part, and splits into single heads
     */
    " bf16 B={33,16,1} H=16 G=4 M=200 N=120 D={40,80} sample=29 chained",
    /* Enough tiles for each plain forward of the other GPUs, with one head in a tile or several */
    HALVES " B=3 H=24 G=2 M=200 N=150 D={32,56,96,120,192,256} sample=29 chained causal_offset=0",
    " bf16 B=3 H=24 M=200 N=150 {D=24,D=77,D=192 value_size=128,D=40 value_size=200} sample=29"
    " chained deterministic key_lengths bottom_right window=70",
    " bf16 B=140 H=12 G=12 M=7 N=70 D={64,136} sample=29 chained bottom_right sinks",
    /* The widest heads, with y in one half or two, and with ragged chunks of both head dimensions
     */
    HALVES " B=2 H=2 M=150 N=200 {D=512,D=328 value_size=72,D=72 value_size=392} sample=3" CAUSAL,
    " bf16 B=2 H=4 G=2 M=150 N=200 D=512 sample=7 {softcap=3 bias[HMN] dbias mask,dropout=0.3,"
    "sinks dsinks key_lengths bottom_right window=70,B=1 S=4 deterministic" PACKED "}",
    " bf16 H=8 G=8 M={1,3} N=5000 D={512,264} sample=7 chained sinks",
    /* f32, at both widths */
    " f32 B=2 H=4 G=2 M=330 N=400 {D=64,D=128,D=72 value_size=20} sample=7"
    " {causal_offset=0,deterministic bias[HMN] dbias dropout=0.3,key_lengths softcap=3}",
    " f32 H=8 G=4 M=1 N=5000 D={64,128} sample=7",
    " f32 H=2 M=1100 N=1300 D=136 sample=11 chained max_workspace=4000000" CAUSAL,
};

/* Forwards on both sides of each rule of Hopper's kernel for decoding. */
static const char *const decoding_cases[] = {
    /* Up to 16 rows, in whole pieces of 8 columns */
    " bf16 B=2 {H=14 G=7,H=5 G=5 M=3,H=4 G=4 M=4,M=16,H=17 G=17} N=200 D={64,128,256} bottom_right",
    " f16 B=2 H=5 G=5 M=3 N=200 {D=64,D=128,D=256,D=72 value_size=24,D=60} bottom_right",
    /* One warp, one block, clusters of several sizes, and a cache too long for the largest */
    " bf16 H=4 G=2 M=2 N={1,33,384,385,449,768,769,5120,5121,11000} D={64,128} sample=3",
    " bf16 B={13,20,33,34,66,67,264,265} H=2 M=1 N=800 D={64,256} sample=29",
    " bf16 B=70 H=8 M=1 N={240,241} D=128 sample=29",
    " bf16 B=5 H=4 G=2 M=3 N={100,1500} D={64,128,256} {key_lengths bottom_right,sinks,q:*300}",
    " bf16 B=3 H=4 G=2 M=3 N={45,1500} D={64,128} mask[B11N] key_lengths bottom_right",
    " bf16 B=3 H=4 G=2 M=3 N={45,1500} D={64,128} mask[N]:step",
    " bf16 B=5 H=4 G=2 M=3 N={100,1500} D=64 key_lengths sinks{,:mask}",
    " bf16 B=5 H=4 G=2 M=3 N={100,1500} D={64,256} {bottom_right window=70,causal_offset=-1}",
    " bf16 B=5 H=4 G=2 M=3 N={100,1500} D=128 {k:tokens v:shift,y:f32:t,q:odd k:flip}",
    " bf16 B=3 H=2 M=3 N=35 D=16 {q:far v:far y:far,k[bKND] v[bKNE],k[BKnD],q[BHmD]}",
    /* Merges in a cluster that take two passes, or leave warps idle */
    " bf16 H=4 G=4 M=4 N=385 D=256",
    " bf16 B=2 H=16 G=16 N=1500 {D=64 value_size=256,D=256 value_size=64}",
};

void for_each_direction(const char *prefix, const char *pattern,
                        void (*test)(const char *description)) {
    /* f32 has the tighter bounds, but only 16 bits reach the tensor cores, or have the general path
     * round between its stages. */
    const char *dtype = target.cuda == target.general ? "f32" : "bf16";
    const bool has_dtype =
        strchr("bf", pattern[strspn(pattern, " {")]) != NULL; /* it comes first */
    const char *const starts[] = {"attention lse lse_remainder", "attention_backward dq dk dv"};
    for (int i = 0; i < COUNT(starts); i++) {
        char text[TEXT_SIZE] = "";
        append(text, "%s %s %s", starts[i], has_dtype ? "" : dtype, pattern);
        for_each_case(prefix, text, test);
    }
}

static void every_head_size(const char *start, void (*test)(const char *description)) {
    const char *const dtypes[] = {"bf16", "f16", "f32"};
    start_group();
    for (int size = 1; size <= 512; size += size < 264 ? 1 : 512 - 264) {
        if (options.quick && size % 88 != 0 && size != 33) continue;
        char text[TEXT_SIZE] = "";
        const int choice = size % 8 ? size % 3 : size / 8 % 2;
        append(text, "%s %s H=2 M=5 N=11 D=%d", start, dtypes[choice], size);
        if (start_variant("head size: %s", text)) test(text);
    }
}

static void more(void (*test)(const char *description)) {
    for (int i = 0; i < COUNT(cases); i++) for_each_direction("table", cases[i], test);
    every_head_size("attention lse", test);
    every_head_size("attention_backward dq dk dv", test);
    for (int i = 0; (target.cuda || options.large) && i < COUNT(large_cases); i++)
        for_each_direction("large", large_cases[i], test);
    for (int i = 0; target.cuda && i < COUNT(decoding_cases); i++) {
        char text[TEXT_SIZE] = "attention lse lse_remainder";
        append(text, "%s", decoding_cases[i]);
        for_each_case("decoding", text, test);
    }
}

static const char *const gradients[] = {
    "attention_backward f64 B=2 H=4 G=2 M=5 N=7 D=3 value_size=2 dq dk dv {dy,dy dlse}"
    " {,softcap=1.5 dbias bias[HMN],mask sinks dsinks,key_lengths bottom_right window=3 sinks,"
    "dropout=0.4 scale=-0.7}",
    NULL,
};

static const char *const full_calls[] = {
    "{attention lse lse_remainder,attention_backward lse_remainder dlse dq dk dv dbias dsinks}"
    " H=4 G=2 M=6 N=6 D=4 bias mask sinks key_lengths:i64 dropout=0.5"
    " {B=2,S=3 query_starts:i64 key_starts:i64}",
    NULL,
};

#define ATTENTIONS "{attention,attention_backward dq} B=2 H=4 M=3 N=5 D=8"

static const bad_call bad_calls[] = {
    {"q", ATTENTIONS " {q:omit,q[HMD],S=3 query_starts key_starts}"},
    {"k", ATTENTIONS " {k:omit,k[1KND],k[BKNM],k[BMND] v[BMNE],k:f64}"},
    {"v", ATTENTIONS " {v:omit,v[BKME],v[B1NE]}"},
    {"y", ATTENTIONS " {y:omit,y[BHNE]}"},
    {"y", "attention M=8 N=8 D=8 {y:@q,y:@v}"},
    {"dq", "attention_backward M=8 N=8 D=8 {dq:@q,dq:@dy,dq dk:@dq}"},
    {"lse", "{attention lse_remainder,attention_backward dq lse:omit} M=3 N=5 D=8"},
    {"dy", "attention_backward dq dy:omit M=3 N=5 D=8"},
    {"bias", ATTENTIONS " bias[NM]"},
    {"mask", ATTENTIONS " {mask[NM],mask:f32}"},
    {"sinks", ATTENTIONS " {sinks[M],sinks[BH]}"},
    {"key_starts", ATTENTIONS " B=1 S=3 {query_starts,key_starts,query_starts key_starts[H]}"},
    {"key_lengths", ATTENTIONS " key_lengths[H]"},
    {"scale", ATTENTIONS " scale={nan,inf,-1e19}"},
    {"softcap", ATTENTIONS " softcap={0,-1,nan,1e19,1e-19}"},
    {"window", ATTENTIONS " {window=3,bottom_right window=0,causal_offset=0 window=-1}"},
    {"dropout", ATTENTIONS " dropout={-0.1,1.1,nan}"},
    {"dropout_state", ATTENTIONS " dropout=0.5 dropout_state{:omit,:i32,[M]}"},
    {"max_keys", ATTENTIONS " max_keys=-1"},
    {"max_queries", ATTENTIONS " max_queries=2 {,key_lengths}"},
    {0},
};

const case_lists attention_cases = {.table = table,
                                    .more = more,
                                    .gradients = gradients,
                                    .full_calls = full_calls,
                                    .bad_calls = bad_calls};
