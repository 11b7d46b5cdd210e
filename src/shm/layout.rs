//! Types that lie in shared memory.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::mapping::Mapping;
use crate::span::SpanMut;
use crate::sync::Word;

/// A type that another process may change at any time.
///
/// # Safety
/// Any bytes are a valid value, and a shared reference allows each of them to change.
pub unsafe trait Layout: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Layout for Word {}
// SAFETY: as above.
unsafe impl Layout for AtomicU32 {}
// SAFETY: it has nothing but its items.
unsafe impl<T: Layout, const N: usize> Layout for [T; N] {}

/// Declares a struct that processes share. Its fields must fill the stated size, which is part of the
/// wire format.
macro_rules! layout {
    ($(
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident: $bytes:tt bytes {
            $($(#[$field_doc:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$doc])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_doc])* $field_visibility $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $bytes && $bytes == 0 $(+ size_of::<$type>())*);

        // SAFETY: its fields are, and it has no padding.
        #[allow(unsafe_code)]
        unsafe impl $crate::shm::layout::Layout for $name
        where
            $($type: $crate::shm::layout::Layout,)*
        {}
    )*};
}
pub(crate) use layout;

/// Plain bytes, which are reached only by copies.
#[repr(C, align(8))]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: it lends nothing but a span.
unsafe impl<const N: usize> Sync for Bytes<N> {}
// SAFETY: all of it is in the cell.
unsafe impl<const N: usize> Layout for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: they are in a cell, and nothing refers to them.
        unsafe { SpanMut::new(self.0.get().cast(), N) }
    }
}

/// Writes a plain record word by word. The caller orders that against its readers.
pub fn store_record<T: IntoBytes + Immutable>(words: &[Word], record: &T) {
    for (word, bytes) in words.iter().zip(record.as_bytes().as_chunks().0) {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
}

pub fn load_record<T: FromBytes + IntoBytes>(words: &[Word]) -> T {
    let mut record = T::new_zeroed();
    for (word, bytes) in words.iter().zip(record.as_mut_bytes().as_chunks_mut().0) {
        *bytes = word.load(Relaxed).to_ne_bytes();
    }
    record
}

/// Plain bytes of a mapping, with their bounds checked once. It keeps the mapping.
#[derive(Clone)]
pub struct Region {
    bytes: SpanMut<'static>,
    _mapping: Mapping,
}

impl Region {
    /// # Panics
    /// Unless the range is within the mapping.
    pub fn of(mapping: &Mapping, offset: usize, len: usize) -> Self {
        Self {
            // SAFETY: it is lent only for as long as this, which keeps the mapping.
            bytes: unsafe { SpanMut::new(mapping.span().part(offset, len).as_ptr(), len) },
            _mapping: mapping.clone(),
        }
    }

    #[inline(always)]
    pub fn span(&self) -> SpanMut<'_> {
        self.bytes
    }
}

/// A part of a mapping, with its bounds checked once. It keeps the mapping.
pub struct Shared<T: ?Sized> {
    part: NonNull<T>,
    mapping: Mapping,
}

// SAFETY: it is a shared reference, to memory that it keeps.
unsafe impl<T: ?Sized + Sync> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Sync> Sync for Shared<T> {}

impl<T: Layout> Shared<T> {
    /// `None` unless the mapping has a `T` at this offset.
    pub fn at(mapping: &Mapping, offset: usize) -> Option<Self> {
        Shared::array_at(mapping, offset, 1).map(|array| array.project(|items| &items[0]))
    }
}

impl<T: Layout> Shared<[T]> {
    pub fn array_at(mapping: &Mapping, offset: usize, count: usize) -> Option<Self> {
        let end = count.checked_mul(size_of::<T>())?.checked_add(offset)?;
        let start = NonNull::new(mapping.span().as_ptr().wrapping_add(offset).cast::<T>())?;
        (end <= mapping.len() && start.is_aligned()).then(|| Self {
            part: NonNull::slice_from_raw_parts(start, count),
            mapping: mapping.clone(),
        })
    }
}

impl<T: ?Sized> Shared<T> {
    /// A part of this part.
    pub fn project<U: ?Sized>(&self, select: impl FnOnce(&T) -> &U) -> Shared<U> {
        Shared {
            part: NonNull::from(select(self)),
            mapping: self.mapping.clone(),
        }
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        self.project(|whole| whole)
    }
}

impl<T: ?Sized> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: it is aligned and within the mapping, and may be changed under a reference.
        unsafe { self.part.as_ref() }
    }
}
