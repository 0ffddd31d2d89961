// Turns a status into PyTorch's exception.
#ifndef PINPOOL_SHIM_ERRORS_HPP
#define PINPOOL_SHIM_ERRORS_HPP

#include <c10/util/Exception.h>
#include <pinpool.h>

#include <string>

namespace pinpool_shim
{

inline bool is_lack_of_room(pinpool_status status)
{
    return status == PINPOOL_ERR_BUDGET || status == PINPOOL_ERR_NO_MEMORY;
}

[[noreturn]] inline void fail(pinpool_status status)
{
    if (is_lack_of_room(status))
        C10_THROW_ERROR(OutOfMemoryError, std::string("pinpool: ") + pinpool_last_error());
    C10_THROW_ERROR(Error, std::string("pinpool: ") + pinpool_last_error());
}

inline void check(pinpool_status status)
{
    if (status != PINPOOL_OK)
        fail(status);
}

} // namespace pinpool_shim

#endif
