//! The numbers of a JSON file, changed in place through a mapping. The kernel keeps what was written
//! however the process ends, so no signal has to be caught.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use crate::cpu::copy::try_copy;
use crate::os::guard::Cover;
use crate::shm::mapping::Mapping;
use crate::span::Span;

/// Room for any `u64`. Digits come first and spaces after, so half a write is still a number.
const FIELD_BYTES: usize = 20;

/// A text with room for its numbers to grow.
pub struct Template {
    pub text: Vec<u8>,
    offsets: Vec<usize>,
}

impl Template {
    /// `render` makes a text in which each of the numbers that it is given stands once.
    pub fn new(numbers: &[u64], render: impl FnOnce(&[u64]) -> String) -> Self {
        let marks: Vec<u64> = (0..numbers.len() as u64).map(|it| u64::MAX - it).collect();
        let text = render(&marks);
        let find = |mark: &u64| text.find(&mark.to_string()).expect("it was rendered");
        let offsets: Vec<usize> = marks.iter().map(find).collect();
        let mut text = text.into_bytes();
        for (&offset, &number) in offsets.iter().zip(numbers) {
            text[offset..][..FIELD_BYTES].copy_from_slice(&field(number));
        }
        Self { text, offsets }
    }
}

pub struct Mirror {
    mapping: Mapping,
    offsets: Vec<usize>,
}

impl Mirror {
    /// `file` holds the template's text. Not every file system can map one.
    pub fn new(file: &File, template: Template) -> Option<Self> {
        Some(Self {
            mapping: Mapping::of_file(file.as_fd(), 0, template.text.len()).ok()?,
            offsets: template.offsets,
        })
    }

    /// False if the file is gone from under us, as when another node removes it from NFS.
    pub fn set(&self, index: usize, number: u64) -> bool {
        let _cover = Cover::renew();
        let target = self.mapping.span().part(self.offsets[index], FIELD_BYTES);
        try_copy(target, Span::of(&field(number))).is_ok()
    }
}

fn field(number: u64) -> [u8; FIELD_BYTES] {
    let mut field = [b' '; FIELD_BYTES];
    let _ = write!(&mut field[..], "{number}");
    field
}
