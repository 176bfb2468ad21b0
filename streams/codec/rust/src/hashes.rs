//! DataWave's short hash, as in `model/hashes.py`, and our digest, as in `model/identity.py`.

use crate::wire::{Unusual, Usual};

/// Over the number of parts, their lengths, and then the parts.
pub fn digest(parts: &[&[u8]]) -> Usual<[u8; 16]> {
    let mut data = Vec::with_capacity(4096);
    for length in [parts.len()].into_iter().chain(parts.iter().map(|part| part.len())) {
        data.extend(u32::try_from(length).map_err(|_| Unusual)?.to_le_bytes());
    }
    parts.iter().for_each(|part| data.extend_from_slice(part));
    let hash = blake2b_simd::Params::new().hash_length(16).hash(&data);
    Ok(std::array::from_fn(|at| hash.as_bytes()[at]))
}

/// Murmur3 with seed 0, as upper-case hex of the little-endian digest.
pub fn short_hash(data: &[u8]) -> [u8; 8] {
    let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
    let digest = murmur3(data).to_le_bytes();
    std::array::from_fn(|at| digit((digest[at / 2] >> (4 - at % 2 * 4)) & 0xF))
}

pub fn put_utf16(out: &mut Vec<u8>, text: &str) {
    if text.is_ascii() {
        out.extend(text.bytes().flat_map(|byte| [byte, 0]));
    } else {
        out.extend(text.encode_utf16().flat_map(u16::to_le_bytes));
    }
}

fn murmur3(data: &[u8]) -> u32 {
    let scramble = |word: u32| {
        let word = word.wrapping_mul(0xCC9E_2D51).rotate_left(15);
        word.wrapping_mul(0x1B87_3593)
    };
    let blocks = data.chunks_exact(4);
    let tail = scramble(blocks.remainder().iter().rfold(0, |word, &b| word << 8 | u32::from(b)));
    let mut hash = blocks.fold(0u32, |hash, block| {
        let word = u32::from_le_bytes([block[0], block[1], block[2], block[3]]);
        let mixed = (hash ^ scramble(word)).rotate_left(13);
        mixed.wrapping_mul(5).wrapping_add(0xE654_6B64)
    });
    hash ^= tail ^ data.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85EB_CA6B);
    hash = (hash ^ hash >> 13).wrapping_mul(0xC2B2_AE35);
    hash ^ hash >> 16
}
