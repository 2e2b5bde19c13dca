//! From a user's key to its name on the server, which shows only the key's digest.

use sha1_smol::Sha1;

use crate::units::KeyHash;

/// A script's keys must share a cluster slot. So keys fall into groups, each with a hash tag, and a
/// group's requests can share a call. Twelve divide evenly among 2, 3, 4 or 6 primaries.
pub(super) const DEFAULT_GROUP_COUNT: usize = DEFAULT_TAGS.len();
pub(super) const MAX_GROUP_COUNT: usize = 1_024;
/// The slot of each lies near the middle of its twelfth of all slots.
const DEFAULT_TAGS: [&str; 12] =
    ["t3", "f1", "yx", "e1", "w3", "hz", "mz", "jb", "wa", "8p", "nz", "ib"];
const SLOT_COUNT: usize = 16_384;

pub(super) type Digest = [u8; 20];

#[derive(Clone, Copy)]
pub(super) struct Key {
    /// Identifies the key in this process.
    pub hash: KeyHash,
    pub digest: Digest,
}

impl Key {
    pub fn new(hash: KeyHash, key_bytes: &[u8]) -> Self {
        Self { hash, digest: Sha1::from(key_bytes).digest().bytes() }
    }

    /// A key in `group` whose digest no user's key has.
    pub fn probe(group: usize) -> Self {
        let mut digest = Digest::default();
        digest[..2].copy_from_slice(&(group as u16).to_be_bytes());
        Self { hash: KeyHash::NONE, digest }
    }
}

/// Splits the slots into `group_count` equal ranges. The tag of each is the smallest decimal number
/// whose slot is in the middle fifth of the range.
fn generate_tags(group_count: usize) -> Vec<String> {
    if group_count == DEFAULT_GROUP_COUNT {
        return DEFAULT_TAGS.map(String::from).into();
    }
    let (mut tags, mut missing_count) = (vec![String::new(); group_count], group_count);
    let mut candidates = (0u32..).map(|number| number.to_string());
    while missing_count > 0
        && let Some(tag) = candidates.next()
    {
        let slot = usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()));
        let fifth = slot % SLOT_COUNT * 5 * group_count / SLOT_COUNT;
        if fifth % 5 == 2 && tags[fifth / 5].is_empty() {
            (tags[fifth / 5], missing_count) = (tag, missing_count - 1);
        }
    }
    tags
}

pub(super) struct Names {
    pub prefix: String,
    pub namespace: String,
    /// How each group's names start. The tag comes before the namespace, which may hold braces.
    group_prefixes: Box<[String]>,
}

impl Names {
    pub fn new(prefix: &str, namespace: &str, group_count: usize) -> Self {
        let tags = generate_tags(group_count).into_iter();
        let group_prefixes = tags.map(|tag| format!("{prefix}{{{tag}}}{namespace}:")).collect();
        Self { prefix: prefix.into(), namespace: namespace.into(), group_prefixes }
    }

    pub fn group_count(&self) -> usize {
        self.group_prefixes.len()
    }

    pub fn group_index(&self, key: &Key) -> usize {
        usize::from(u16::from_be_bytes([key.digest[0], key.digest[1]])) % self.group_count()
    }

    pub fn write_name(&self, key: &Key, name: &mut Vec<u8>) {
        let hex = |digit: u8| b"0123456789abcdef"[usize::from(digit)];
        self.group_prefixes[self.group_index(key)].as_bytes().clone_into(name);
        name.extend(key.digest.map(|byte| [hex(byte >> 4), hex(byte & 15)]).as_flattened());
    }
}
