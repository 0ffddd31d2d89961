/*
 * The pieces that jemalloc has given back of blocks that it still uses a part of. The pool can only
 * take a whole block, so until then they are offered to jemalloc again: to the same arena only,
 * because jemalloc assumes that the extents next to one that it has split off are its arena's.
 */
#include "internal.h"

#include <stdlib.h>

struct piece {
    struct piece *next;
    struct block *block;
    char *base;
    size_t size;
};

/* Needs the lock. Moves the block's pieces to the front of *list. */
static void unlink_pieces(struct block *block, struct piece **list)
{
    for (struct piece **link = &block->allocator->pieces; *link;) {
        struct piece *piece = *link;
        if (piece->block != block) {
            link = &piece->next;
            continue;
        }
        *link = piece->next;
        piece->next = *list;
        *list = piece;
    }
}

bool ppj_pieces_put(struct block *block, char *base, size_t size)
{
    if (size == block->size)
        return true;
    pinpool_jemalloc *allocator = block->allocator;
    /* Without memory for this, the piece is merely not reused. */
    struct piece *piece = malloc(sizeof *piece);
    struct piece *obsolete = NULL;
    pthread_mutex_lock(&allocator->pieces_lock);
    if (piece) {
        *piece = (struct piece){allocator->pieces, block, base, size};
        allocator->pieces = piece;
    }
    block->returned += size;
    bool whole = block->returned == block->size;
    if (whole)
        unlink_pieces(block, &obsolete);
    pthread_mutex_unlock(&allocator->pieces_lock);
    while (obsolete) {
        piece = obsolete;
        obsolete = piece->next;
        free(piece);
    }
    return whole;
}

struct block *ppj_pieces_take(pinpool_jemalloc *allocator, unsigned arena, size_t size,
                              size_t alignment, void **base)
{
    struct block *block = NULL;
    struct piece *used_up = NULL;
    pthread_mutex_lock(&allocator->pieces_lock);
    struct piece **link = &allocator->pieces;
    while (*link && ((*link)->size < size || (*link)->block->arena != arena ||
                     (uintptr_t)(*link)->base % alignment != 0))
        link = &(*link)->next;
    struct piece *piece = *link;
    if (piece) {
        block = piece->block;
        block->returned -= size;
        *base = piece->base;
        piece->base += size;
        piece->size -= size;
    }
    if (piece && piece->size == 0) {
        used_up = piece;
        *link = piece->next;
    }
    pthread_mutex_unlock(&allocator->pieces_lock);
    free(used_up);
    return block;
}
