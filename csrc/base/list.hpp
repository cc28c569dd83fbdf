#pragma once

namespace stepwire {

// A node of a circular list, embedded in its owner, so that joining and leaving never allocate.
// A list is a node with no owner: `node->next->owner` is null at its end.
struct Node {
  Node* next;
  Node* previous;
  void* owner;

  void init(void* object) noexcept {
    next = previous = this;
    owner = object;
  }
  // An empty list is alone, and so is a node that is in no list.
  bool alone() const noexcept { return next == this; }
  void* first() const noexcept { return next->owner; }
  void leave() noexcept {
    previous->next = next;
    next->previous = previous;
    next = previous = this;
  }
  // Moves `node` here from whichever list it is in.
  void append(Node* node) noexcept {
    node->leave();
    node->previous = previous;
    node->next = this;
    previous->next = node;
    previous = node;
  }
};

}  // namespace stepwire
