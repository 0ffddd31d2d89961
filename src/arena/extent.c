#include "arena/extent.h"

#include "base/hash.h"

static uintptr_t address_of(const struct extent *extent)
{
    return (uintptr_t)block_base(&extent->block);
}

static uint64_t priority_of(const struct extent *extent)
{
    return hash_mix(address_of(extent));
}

static bool sorts_before(const struct extent *extent, size_t capacity, uintptr_t address)
{
    if (extent->block.capacity != capacity)
        return extent->block.capacity < capacity;
    return address_of(extent) < address;
}

static bool precedes(const struct extent *a, const struct extent *b)
{
    return sorts_before(a, b->block.capacity, address_of(b));
}

static struct extent **child_toward(struct extent *parent, const struct extent *extent)
{
    return precedes(extent, parent) ? &parent->smaller : &parent->larger;
}

void pp_extent_tree_insert(struct extent **root, struct extent *extent)
{
    uint64_t priority = priority_of(extent);
    while (*root && priority_of(*root) > priority)
        root = child_toward(*root, extent);
    /* The extent takes this place, and the subtree that had it is dealt out to its two sides. */
    struct extent *rest = *root;
    struct extent **smaller = &extent->smaller;
    struct extent **larger = &extent->larger;
    while (rest) {
        if (precedes(rest, extent)) {
            *smaller = rest;
            smaller = &rest->larger;
            rest = rest->larger;
        } else {
            *larger = rest;
            larger = &rest->smaller;
            rest = rest->smaller;
        }
    }
    *smaller = NULL;
    *larger = NULL;
    *root = extent;
}

void pp_extent_tree_remove(struct extent **root, struct extent *extent)
{
    while (*root != extent)
        root = child_toward(*root, extent);
    struct extent *smaller = extent->smaller;
    struct extent *larger = extent->larger;
    while (smaller && larger) {
        if (priority_of(smaller) > priority_of(larger)) {
            *root = smaller;
            root = &smaller->larger;
            smaller = smaller->larger;
        } else {
            *root = larger;
            root = &larger->smaller;
            larger = larger->smaller;
        }
    }
    *root = smaller ? smaller : larger;
}

static struct extent *first_from(struct extent *root, size_t capacity, uintptr_t address)
{
    struct extent *first = NULL;
    while (root) {
        if (sorts_before(root, capacity, address)) {
            root = root->larger;
        } else {
            first = root;
            root = root->smaller;
        }
    }
    return first;
}

struct extent *pp_extent_tree_best_fit(struct extent *root, size_t size, size_t alignment)
{
    struct extent *extent = first_from(root, size, 0);
    while (extent && !run_fits(block_base(&extent->block), extent->block.capacity, size, alignment))
        extent = first_from(root, extent->block.capacity, address_of(extent) + 1);
    return extent;
}

size_t pp_extent_tree_largest(const struct extent *root)
{
    while (root && root->larger)
        root = root->larger;
    return root ? root->block.capacity : 0;
}
