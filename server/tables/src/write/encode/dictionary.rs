//! A column chunk's dictionary, and Parquet's plain encoding.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use super::shred::Values;
use crate::budget::MIB;

/// An index is a `u16`, and a slot holds one more than it.
const MAX_ENTRIES: usize = u16::MAX as usize;
const MAX_BYTES: usize = MIB;
/// Bytes up to this length are their own key.
const INLINE: usize = 15;

/// Random, so that no input can be made to collide.
static SEED: LazyLock<(u64, u64, foldhash::fast::RandomState)> =
    LazyLock::new(|| (rand::random::<u64>() | 1, rand::random(), <_>::default()));

pub(super) fn put_plain(out: &mut Vec<u8>, values: &Values) {
    match values {
        Values::Bits(bits) => out.extend_from_slice(&bits.sliced()[..bits.len().div_ceil(8)]),
        Values::Words32(words) => out.extend_from_slice(words.inner()),
        Values::Words64(words) => out.extend_from_slice(words.inner()),
        Values::Bytes { offsets, data, fixed } => {
            let (start, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
            if *fixed {
                return out.extend_from_slice(&data[start..end]);
            }
            out.reserve(end - start + 4 * offsets.len());
            for pair in offsets.windows(2) {
                out.extend_from_slice(&(pair[1] - pair[0]).to_le_bytes());
                out.extend_from_slice(&data[pair[0] as usize..pair[1] as usize]);
            }
        }
    }
}

/// An open-addressed table that is at most a quarter full.
#[derive(Default)]
pub(super) struct Dictionary {
    slots: Vec<u16>,
    /// A word, or up to 15 bytes and their length, or else a hash and a length.
    keys: Vec<u128>,
    /// Where each entry's bytes start in `plain`.
    starts: Vec<u32>,
    /// The dictionary page.
    pub plain: Vec<u8>,
}

fn hash(key: u128, seed: (u64, u64)) -> usize {
    let product = u128::from(key as u64 ^ seed.1) * u128::from((key >> 64) as u64 ^ seed.0);
    (((product >> 64) as u64 ^ product as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize
}

impl Dictionary {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn memory(&self) -> usize {
        2 * self.slots.capacity() + 16 * self.keys.capacity() + 4 * self.starts.capacity() + self.plain.capacity()
    }

    /// Keeps the first `entries`, whose page is `bytes` long, and takes no more.
    pub fn close(&mut self, entries: usize, bytes: usize) {
        self.plain.truncate(bytes);
        self.keys.truncate(entries);
        self.plain.shrink_to_fit();
        self.keys.shrink_to_fit();
        (self.slots, self.starts) = <_>::default();
    }

    fn free_slot(&self, key: u128, seed: (u64, u64)) -> usize {
        let mask = self.slots.len() - 1;
        (hash(key, seed)..).map(|slot| slot & mask).find(|slot| self.slots[*slot] == 0).unwrap_or(0)
    }

    #[cold]
    fn insert(&mut self, key: u128, prefix: &[u8], bytes: &[u8], most: usize) -> Option<u16> {
        if self.len() >= most || self.plain.len() + bytes.len() > MAX_BYTES {
            return None;
        }
        let seed = (SEED.0, SEED.1);
        if self.len() * 4 >= self.slots.len() {
            self.slots = vec![0; self.slots.len() * 4];
            for index in 0..self.len() {
                let slot = self.free_slot(self.keys[index], seed);
                self.slots[slot] = index as u16 + 1;
            }
        }
        self.plain.extend_from_slice(prefix);
        self.starts.push(self.plain.len() as u32);
        self.plain.extend_from_slice(bytes);
        self.keys.push(key);
        let slot = self.free_slot(key, seed);
        self.slots[slot] = self.len() as u16;
        Some(self.len() as u16 - 1)
    }

    #[inline(always)]
    fn find(&self, key: u128, seed: (u64, u64), is_match: impl Fn(usize) -> bool) -> Option<u16> {
        let mut slot = hash(key, seed);
        loop {
            let index = self.slots[slot & (self.slots.len() - 1)].checked_sub(1)?;
            if self.keys[usize::from(index)] == key && is_match(index.into()) {
                return Some(index);
            }
            slot += 1;
        }
    }

    #[inline(always)]
    fn intern_word<const N: usize>(&mut self, bytes: [u8; N], key: u64, seed: (u64, u64), most: usize) -> Option<u16> {
        self.find(key.into(), seed, |_| true).or_else(|| self.insert(key.into(), &[], &bytes, most))
    }

    /// Each value's index, or `None` if that would take more than `most` entries or too many bytes.
    pub fn intern(&mut self, values: &Values, most: usize) -> Option<Vec<u16>> {
        let (most, seed) = (most.min(MAX_ENTRIES), (SEED.0, SEED.1));
        if self.slots.is_empty() {
            self.slots = vec![0; 256];
        }
        let mut indices = vec![0; values.len()];
        match values {
            Values::Bits(_) => return None,
            Values::Words32(words) => {
                for (index, word) in indices.iter_mut().zip(words.iter()) {
                    *index = self.intern_word(word.to_le_bytes(), *word as u64, seed, most)?;
                }
            }
            Values::Words64(words) => {
                for (index, word) in indices.iter_mut().zip(words.iter()) {
                    *index = self.intern_word(word.to_le_bytes(), *word as u64, seed, most)?;
                }
            }
            Values::Bytes { offsets, data, fixed } => {
                let (data, hasher) = (data.as_slice(), &SEED.2);
                for (index, pair) in indices.iter_mut().zip(offsets.windows(2)) {
                    let (start, length) = (pair[0] as usize, (pair[1] - pair[0]) as usize);
                    let bytes = &data[start..start + length];
                    let (key, found);
                    if length <= INLINE {
                        let padded = || std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
                        let window = u128::from_le_bytes(data[start..].first_chunk().copied().unwrap_or_else(padded));
                        key = window & LOW_BYTES[length] | (length as u128) << 120;
                        found = self.find(key, seed, |_| true);
                    } else {
                        key = u128::from(hasher.hash_one(bytes)) | (length as u128) << 64 | 0xff << 120;
                        found = self.find(key, seed, |at| self.plain[self.starts[at] as usize..][..length] == *bytes);
                    }
                    *index = match found {
                        Some(found) => found,
                        None => {
                            self.insert(key, &(length as u32).to_le_bytes()[..if *fixed { 0 } else { 4 }], bytes, most)?
                        }
                    };
                }
            }
        }
        Some(indices)
    }
}

/// Masks that keep the first 0 to 15 bytes of a little-endian word.
const LOW_BYTES: [u128; INLINE + 1] = {
    let (mut masks, mut length) = ([0; INLINE + 1], 0);
    while length <= INLINE {
        masks[length] = (1 << (8 * length)) - 1;
        length += 1;
    }
    masks
};
