#include "config/options.h"
#include "support/fixtures.h"
#include "support/mock_host.h"

#include <stdio.h>
#include <stdlib.h>

static const struct host_facts host = {
    .memory = 100 * GIB, .ranks = 4, .cpus = 64, .cpu_quota = SIZE_MAX};

static pinpool_status apply(const char *options, struct settings *settings)
{
    *settings = pp_settings_default(&host);
    return pp_settings_apply(settings, options, "options", &host);
}

TEST(the_default_budget_is_shared_among_the_ranks)
{
    struct settings settings;
    OK(apply(NULL, &settings));
    ck_assert_uint_eq(settings.max_pinned, 20 * GIB);
    ck_assert(settings.source == SOURCE_HOSTALLOC && settings.reserve == 0);
    ck_assert(settings.device == GPU_ANY_DEVICE && settings.arenas == 16);
}

TEST(staging_has_no_more_threads_than_the_quota_of_processor_time)
{
    struct host_facts throttled = host;
    throttled.cpu_quota = 3;
    ck_assert_uint_eq(pp_settings_default(&host).stage_threads, 8);
    ck_assert_uint_eq(pp_settings_default(&throttled).stage_threads, 3);
}

TEST(sizes_read_as_meant)
{
    static const struct {
        const char *text;
        size_t size;
    } sizes[] = {
        {"0", 0},
        {"4096", 4096},
        {"0100", 100},
        {"100 B", 100},
        {"100 bytes", 100},
        {"0.0", 0},
        {"4e9", 4000000000},
        {"1.5E+3K", 1500 * KIB},
        {"25e-2G", GIB / 4},
        {"268435456.0", GIB / 4},
        {"6871947673.6", 6871947673},
        {"4_000_000", 4000000},
        {"4Gi", 4 * GIB},
        {"512 Mi", 512 * MIB},
        {"'4G'", 4 * GIB},
        {"4k", 4 * KIB},
        {"4KB", 4 * KIB},
        {"4 GiB", 4 * GIB},
        {"1.5g", 3 * GIB / 2},
        {".5M", MIB / 2},
        {"2T", 2048 * GIB},
        {"8.1G", 8697308774},
        {"50%", 50 * GIB},
        {"100 %", 100 * GIB},
        {"0.5%", GIB / 2},
        {"1.000000000000000000000000001K", KIB},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        char options[64];
        struct settings settings;
        (void)snprintf(options, sizeof options, "reserve=%s", sizes[i].text);
        OK(apply(options, &settings));
        ck_assert_uint_eq(settings.reserve, sizes[i].size);
    }
}

TEST(spellings_of_one_string_agree)
{
    static const char *const spellings[] = {
        "max_pinned=4G,source=pageable,device=1",
        "\"max-pinned=4Gi,source=pageable,device=cuda:1\"",
        "max_pinned=\"4G\",source='pageable',device:GPU:1",
        "max_pinned=4294967296.0,source=pageable,device=cuda,device=1.0",
        " MAX_PINNED : 4 gb ;; Source=PAGEABLE,\tdevice = 1,",
        "\r\nmax_pinned=4G\r\nsource:pageable\ndevice=1\n",
        "max_pinned=1G,device=1,source=pageable,max_pinned=4G,shrink_before_growth=Yes",
    };
    struct settings expected = pp_settings_default(&host);
    expected.max_pinned = 4 * GIB;
    expected.may_overdraw = false;
    expected.source = SOURCE_PAGEABLE;
    expected.device = 1;
    struct settings settings;
    for (size_t i = 0; i < ARRAY_LENGTH(spellings); i++) {
        OK(apply(spellings[i], &settings));
        ck_assert_ptr_null(pp_settings_difference(&settings, &expected));
    }
    OK(apply("max_pinned=4G,source=pageable,device=1,shrink_before_growth=off", &settings));
    ck_assert_str_eq(pp_settings_difference(&settings, &expected), "shrink_before_growth");
}

TEST(a_bad_size_names_its_key_and_what_it_accepts)
{
    static const char *const sizes[] = {
        "",
        "0",
        "-1",
        "+1",
        "1.5",
        "4X",
        "4GG",
        "0.8",
        "1.0",
        "5e-1",
        "1_",
        "1__0",
        "1e",
        "1e+-3",
        "1e99999999999999999999",
        "4iB",
        "4 4G",
        "G",
        ".",
        "4.G",
        "0x10",
        "101%",
        "100.1%",
        "nan",
        "4G=",
        "18446744073709551617",
        "99999999999T",
        "0.0000001K",
    };
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        char options[64];
        struct settings settings;
        (void)snprintf(options, sizeof options, "max_pinned=%s", sizes[i]);
        ck_assert_msg(apply(options, &settings) == PINPOOL_ERR_INVALID, "took %s", options);
        EXPECT_MESSAGE("max_pinned");
        EXPECT_MESSAGE("K, M, G or T");
    }
}

TEST(anything_else_is_invalid_and_explained)
{
    static const char *const cases[][2] = {
        {"max_pined=4G", "max_pinned, reserve"},
        {"=4G", "is not a key"},
        {"reserve", "reserve cannot be \"\""},
        {"source=disk", "hostalloc, register"},
        {"device=-1", "device cannot be"},
        {"device=cuda:", "device cannot be"},
        {"device=cpu", "device cannot be"},
        {"device=1.5", "device cannot be"},
        {"device=4294967296", "device cannot be"},
        {"arenas=0", "1 to 256"},
        {"arenas=257", "1 to 256"},
        {"fork=no", "inherit or exclude"},
        {"reserve_chunk=1M", "at least 2M"},
        {"decay=10", "with its unit"},
        {"decay=-1s", "decay cannot be"},
        {"decay=99999999999999h", "decay cannot be"},
        {"numa_node=-2", "gpu, any"},
        {"numa_node=1024", "numa_node cannot be"},
        {"shrink_before_growth=maybe", "on or off"},
        {"trace=", "a file's path"},
        {"trace=on", "a file's path"},
        {"trace=a%d", "%p for the process"},
        {"trace=a%", "%p for the process"},
        {"trace_limit=63K", "at least 64K"},
        {"tracer=a", "trace, trace_limit"},
        {"max_pinned=1,5G", "\"5G\" is not a key"},
        {"source=%s%n", "\"%s%n\""},
    };
    struct settings settings;
    for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
        EXPECT(PINPOOL_ERR_INVALID, apply(cases[i][0], &settings));
        EXPECT_MESSAGE(cases[i][1]);
    }
    static char commas[MAX_OPTIONS_LENGTH + 2];
    OK(apply(memset(commas, ',', MAX_OPTIONS_LENGTH), &settings));
    EXPECT(PINPOOL_ERR_INVALID, apply(memset(commas, ',', MAX_OPTIONS_LENGTH + 1), &settings));
}

TEST(a_later_trace_replaces_an_earlier_one)
{
    struct settings settings;
    struct settings expected;
    OK(apply("trace=a longer path,trace=A", &settings));
    OK(apply("trace=A,trace_limit=64M", &expected));
    ck_assert_ptr_null(pp_settings_difference(&settings, &expected));
    OK(apply("trace=a", &settings));
    ck_assert_str_eq(pp_settings_difference(&settings, &expected), "trace");
    OK(apply("trace=a,trace=Off", &settings));
    ck_assert_str_eq(settings.trace, "");
}

TEST(times_read_as_meant)
{
    static const struct {
        const char *options;
        int64_t decay;
    } times[] = {
        {"", 10000},           {"decay=OFF", DECAY_OFF},    {"decay=0", 0},
        {"decay=250 ms", 250}, {"decay=1.5s", 1500},        {"decay=2min", 120000},
        {"decay=1h", 3600000}, {"decay=30 Seconds", 30000}, {"decay=5m", 300000},
        {"decay=1e3ms", 1000},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(times); i++) {
        struct settings settings;
        OK(apply(times[i].options, &settings));
        ck_assert_int_eq(settings.decay, times[i].decay);
    }
}

static const char *const sources[] = {"source=hostalloc", "source=register", "source=vmm",
                                      "source=auto", "source=pageable"};

TEST_EACH(a_request_beyond_the_cgroups_limit_is_refused_before_any_pin, sources)
{
    static const char *const files[] = {"proc/self/cgroup", "0::/\n", "sys/fs/cgroup/memory.max",
                                        "1073741824\n", NULL};
    clearenv();
    pinpool_pool *pool = new_pool_on_host(sources[_i], files);
    void *block;
    EXPECT(PINPOOL_ERR_BUDGET, pinpool_alloc(pool, 2 * GIB, &block));
    EXPECT_MESSAGE("819.1 MiB");
    ck_assert_uint_eq(stats_of(pool).pin_calls, 0);
    pinpool_description description = description_of(pool);
    ck_assert(description.cgroup_limit_bytes == GIB && description.ranks == 1);
}
