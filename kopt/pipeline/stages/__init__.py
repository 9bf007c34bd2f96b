"""The stages of a build, in the order in which a candidate meets them.

regions       survey
candidates    rule_candidates; reuse and locate, for an old bundle; agent_regions, agent_briefs and agent_candidates
gates 1-2     gate_1_2_region
blocks        contests, block_choice, selection
stitch        stitching
gates 3-4     gate_3_model, gate_4_speed; proof runs them, and chooses again if a candidate is wrong
bundle        precompile
"""
