// Prints zod.json: what zod emits for its common types, each with a value that zod accepts.
// Run it where `npm install zod zod-to-json-schema` has been run.
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const ID = "123e4567-e89b-42d3-a456-426614174000";
const both = (z) => {
  const tree = z.object({ name: z.string(), children: z.array(z.lazy(() => tree)) });
  const pet = (kind) => z.object({ kind: z.literal(kind), age: z.number() });
  return {
    described: [z.string().min(1).max(9).describe("A name").default("a"), "München"],
    number: [z.number().positive().lt(10).multipleOf(0.5), 1.5],
    int: [z.number().int(), -3],
    nullish: [z.boolean().nullish(), null],
    any: [z.any(), [1]],
    enum: [z.enum(["a", "b"]), "b"],
    union: [z.union([z.string(), z.number()]), 1],
    discriminated: [z.discriminatedUnion("kind", [pet("cat"), pet("dog")]), { kind: "dog", age: 1 }],
    intersection: [z.intersection(z.number().min(1), z.number().max(3)), 2],
    array: [z.array(z.string()).nonempty().readonly(), ["a"]],
    tuple: [z.tuple([z.string(), z.number()]), ["a", 1]],
    tuple_rest: [z.tuple([z.string()]).rest(z.number()), ["a", 1, 2]],
    record: [z.record(z.string(), z.number()), { a: 1 }],
    record_enum: [z.record(z.enum(["a", "b"]), z.number()), { a: 1, b: 2 }],
    record_regex: [z.record(z.string().regex(/^x-/), z.number()), { "x-a": 1 }],
    record_min: [z.record(z.string().min(1), z.number()), { a: 1 }],
    record_uuid: [z.record(z.string().uuid(), z.number()), { [ID]: 1 }],
    loose: [z.object({ a: z.string() }).passthrough(), { a: "", b: 1 }],
    never: [z.object({ a: z.never().optional() }), {}],
    recursive: [tree, { name: "a", children: [{ name: "b", children: [] }] }],
    regex: [z.string().regex(/^[\w.-]+\/\d+$/), "a.b/1"],
    password: [z.string().regex(/^(?=.*[A-Z])(?=.*\d).{4,}$/), "abC1"],
    affixes: [z.string().startsWith("a-").endsWith(".z").includes("m"), "a-m.z"],
    email: [z.string().email(), "a.b@example.com"],
    url: [z.string().url(), "https://example.com/a?b=1"],
    uuid: [z.string().uuid(), ID],
    cuid: [z.string().cuid(), "cjld2cjxh0000qzrmn831i7rn"],
    ulid: [z.string().ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
    nanoid: [z.string().nanoid(), "V1StGXR8_Z5jdHi6B-myT"],
    emoji: [z.string().emoji(), "🙂"],
    base64: [z.string().base64(), "YQ=="],
    datetime: [z.string().datetime(), "2024-02-29T12:00:00Z"],
    date: [z.string().date(), "2024-02-29"],
    time: [z.string().time(), "12:00:00"],
    duration: [z.string().duration(), "P1DT2H"],
  };
};
const only4 = {
  local_datetime: [z.iso.datetime({ local: true }), "2024-02-29T12:00:00"],
  ipv4: [z.ipv4(), "192.0.2.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidr: [z.cidrv4(), "192.0.2.0/24"],
  hostname: [z.hostname(), "example.com"],
  e164: [z.e164(), "+15555550100"],
  lowercase: [z.string().lowercase(), "abc"],
  template: [z.templateLiteral([z.number(), "px"]), "3px"],
  float64: [z.float64(), 1.5],
  float32: [z.float32(), 1.5],
  json: [z.json(), { a: [1, null] }],
  partial_record: [z.partialRecord(z.enum(["a", "b"]), z.number()), { b: 2 }],
  meta: [z.string().meta({ id: "Name", deprecated: true, examples: ["a"] }), "a"],
};
const lines = (label, types, { object }, emit) =>
  Object.entries(types).map(([name, [type, value]]) => {
    type.parse(value);
    return `"${label} ${name}": ${JSON.stringify([emit(object({ v: type })), { v: value }])}`;
  });
const { tuple, tuple_rest, recursive } = both(z);
const all = [
  ...lines("zod 4", { ...both(z), ...only4 }, z, z.toJSONSchema),
  ...lines("zod 4 draft-7", { tuple, tuple_rest, recursive }, z, (type) => z.toJSONSchema(type, { target: "draft-7" })),
  ...lines("zod 3", both(z3), z3, zodToJsonSchema),
];
console.log(`{\n${all.join(",\n")}\n}`);
