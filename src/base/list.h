/* An intrusive, circular, doubly linked list. The head is a node that belongs to no item. */
#ifndef PINPOOL_BASE_LIST_H
#define PINPOOL_BASE_LIST_H

#include "base/util.h"

struct list {
    struct list *next;
    struct list *prev;
};

/* The body must not remove node. */
#define LIST_FOR_EACH(node, head)                                                                  \
    for (struct list * (node) = (head)->next; (node) != (head); (node) = (node)->next)

static inline void list_init(struct list *head)
{
    head->next = head;
    head->prev = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

static inline void list_push_front(struct list *head, struct list *node)
{
    node->next = head->next;
    node->prev = head;
    head->next->prev = node;
    head->next = node;
}

static inline void list_push_back(struct list *head, struct list *node)
{
    list_push_front(head->prev, node);
}

static inline void list_remove(struct list *node)
{
    node->prev->next = node->next;
    node->next->prev = node->prev;
}

/* NULL if the list is empty. */
static inline struct list *list_pop_front(struct list *head)
{
    struct list *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->prev = head;
    return node;
}

/* Moves every node of from to the back of head. */
static inline void list_move_all(struct list *head, struct list *from)
{
    if (list_is_empty(from))
        return;
    from->next->prev = head->prev;
    head->prev->next = from->next;
    from->prev->next = head;
    head->prev = from->prev;
    list_init(from);
}

#endif
