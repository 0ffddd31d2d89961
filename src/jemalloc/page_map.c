/* A lock-free map from a page to its block. A leaf is address space until it is written. */
#include "internal.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LEAF_BYTES (((size_t)1 << LEAF_SHIFT) / PAGE_BYTES * sizeof(struct page))

_Atomic(struct page *) ppj_leaves[LEAVES];

static bool ensure_leaf(size_t index)
{
    if (index >= LEAVES || ppj_leaves[index])
        return index < LEAVES;
    struct page *leaf = mmap(NULL, LEAF_BYTES, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (leaf == MAP_FAILED)
        return false;
    (void)madvise(leaf, LEAF_BYTES, MADV_NOHUGEPAGE);
    struct page *none = NULL;
    if (!atomic_compare_exchange_strong(&ppj_leaves[index], &none, leaf))
        munmap(leaf, LEAF_BYTES);
    return true;
}

bool ppj_map_add(struct block *block, const char *start, size_t size)
{
    size_t last = ((uintptr_t)start + size - 1) >> LEAF_SHIFT;
    for (size_t index = (uintptr_t)start >> LEAF_SHIFT; index <= last; index++) {
        if (!ensure_leaf(index))
            return false;
    }
    /* Release: whoever finds the block finds it initialized. */
    for (size_t offset = 0; offset < size; offset += PAGE_BYTES)
        atomic_store_explicit(&page_of(start + offset)->block, block, memory_order_release);
    return true;
}

/* That happens after a record of an inner address, and its use still points at the word. */
static bool any_in_use(use_word *words)
{
    for (size_t i = 0; i < PAGE_BYTES / OBJECT_ALIGNMENT; i++) {
        if (words[i])
            return true;
    }
    return false;
}

void ppj_map_remove(const char *start, size_t size)
{
    for (size_t offset = 0; offset < size; offset += PAGE_BYTES) {
        struct page *page = page_of(start + offset);
        /* Relaxed: a lock or the pool's free comes between this and the page's next use. */
        atomic_store_explicit(&page->block, NULL, memory_order_relaxed);
        if (page->words && !any_in_use(page->words))
            free(atomic_exchange(&page->words, NULL));
    }
}

use_word *ppj_map_make_word(const void *address)
{
    struct page *page = page_of(address);
    if (!page->words) {
        use_word *none = NULL;
        use_word *words = calloc(PAGE_BYTES / OBJECT_ALIGNMENT, sizeof *words);
        if (!atomic_compare_exchange_strong(&page->words, &none, words))
            free(words);
    }
    return word_of(page, address);
}
