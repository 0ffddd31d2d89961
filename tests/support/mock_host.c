#include "support/mock_host.h"

#include "pool/pool.h"
#include "support/harness.h"
#include "support/mock_tree.h"

static void destroy(void *pool)
{
    OK(pp_pool_destroy(pool));
}

pinpool_status create_on_host(const char *options, const char *const *files, pinpool_pool **pool)
{
    struct host_facts host = pp_host_facts(new_mock_tree(files));
    struct settings settings = pp_settings_default(&host);
    OK(pp_settings_apply(&settings, options, "options", &host));
    pinpool_status status = pp_pool_create(&settings, &host, pool);
    if (status == PINPOOL_OK)
        defer(destroy, *pool);
    return status;
}

pinpool_pool *new_pool_on_host(const char *options, const char *const *files)
{
    pinpool_pool *pool;
    OK(create_on_host(options, files, &pool));
    return pool;
}
