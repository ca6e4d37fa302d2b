// The addresses within a replay that lead to another episode, another life, or all of one value.

import * as address from "./address.js";

export const NO_VALUE = { show: null, of: null, of_life: null, part: null, written: null };

export const episodeLink = (episode) => address.here({ episode, agent: null, life: null, t: null, whole: null, offset: null, ...NO_VALUE });

/** It follows a life from step `t`, or from its first. */
export const followLink = ({ agent, life }, t = null) => address.here({ agent, life, t, whole: null, lives: null, ...NO_VALUE });

export const valueLink = ({ agent, life }, column) => address.here({ ...NO_VALUE, show: column, of: agent, of_life: life });
