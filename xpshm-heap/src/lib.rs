//! `libxpshm_heap.so`: preloaded, it serves the large blocks of the `malloc` family from shared
//! memory that the plugin hands it. All else goes to the next allocator in the lookup order.
//!
//! It has no Rust interface. Naming this crate in a program would replace that program's `malloc`.

mod decline;
mod exports;
mod extents;
mod fork;
mod heap;
mod huge;
mod lock;
mod next;
mod pages;
mod space;
